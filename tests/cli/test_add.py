import io
import json
import sys

import pytest

from oneunit_redis import Queue, create_queue
from tests.support.proxy import SilentServer

LINES = '{"to": "zoë"}\n{"text": "a\u2028b\x85"}\n'


@pytest.fixture
def mail(url, own):
    return own(create_queue("mail", url))


@pytest.fixture
def add(cli, tmp_path):
    async def add(content, *arguments):
        (file := tmp_path / "jobs.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        return await cli("add", "mail", *arguments, "--file", file)

    return add


async def test_one_job_gets_its_data_and_options_and_a_repeat_says_so(cli, mail):
    command = ("add", "mail", "send", '{"to": 1}', "--id", "x", "--delay", "1.5m", "--opts", '{"attempts": 7}')
    assert (await cli(*command)).out == "Added job x\n"
    job = await mail.getJob("x")
    assert (job.name, job.data, job.delay, job.attempts) == ("send", {"to": 1}, 90_000, 7)
    assert (await cli(*command, "--json")).json() == {"added": 0, "ids": ["x"]}


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.rstrip("\n"),
        LINES.replace("\n", "\r\n"),
        LINES.replace("\n", "\r"),
        "\n" + LINES.replace("\n", " \t\n\n"),
        LINES.encode("utf-8-sig"),
        LINES.replace("\n", "\r\n").encode("utf-16"),
        LINES.replace("{", "\ufeff{"),
    ],
)
async def test_a_file_gives_the_same_jobs_however_it_was_saved(add, mail, content):
    assert (await add(content, "send")).out == "Added 2 jobs\n"
    assert [job.data for job in await mail.getJobs("waiting", asc=True)] == [{"to": "zoë"}, {"text": "a\u2028b\x85"}]


async def test_whole_jobs_come_from_standard_input_in_order_with_repeats_counted(cli, mail, monkeypatch):
    jobs = [{"name": "send", "data": n} for n in range(1500)]
    jobs += [{"name": "a", "opts": {"jobId": "x"}}, {"name": "b", "opts": {"deduplication": {"id": "d"}}}] * 2
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(map(json.dumps, jobs)).encode())))
    assert (await cli("add", "mail", "--file", "-")).out == "Added 1,502 jobs. Already there: 2\n"
    assert [job.data for job in await mail.getJobs("waiting", asc=True)] == [*range(1500), {}, {}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"name": "a",}', "not valid JSON"),
        (b'{"name": "a", "data": 12345678901234567890123}', "beyond 2**53"),
        (b'{"name": "a", "data": NaN}', "NaN"),
        (b'{"name": "a", "data": {}, "options": {}}', "did you mean 'opts'"),
        (b'{"name": "a", "opts": {"jobId": "7"}}', "must not be an integer"),
        (b'{"name": "a", "opts": {"parent": {"id": "p", "queue": "bull:p"}}}', "with a parent"),
        (b'{"name": "Ada", "email": "ada@example.com"}', "give a NAME"),
        (b'{"name": "caf\xe9"}', "not UTF-8"),
        (b"# exported today", "no comments"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:50],
)
async def test_a_bad_line_is_named_by_number_and_nothing_is_added(add, raw, line, cause):
    status, out, err = await add(b'{"name": "good"}\n' * 1200 + b"\n" + line)
    assert (status, out, err.count("\n"), await raw.dbsize()) == (2, "", 1, 0)
    assert all(part in err for part in ("Line 1202: ", cause, "Nothing was added"))


@pytest.mark.parametrize("indent", [None, 2])
async def test_a_json_array_is_not_taken_for_one_job(add, raw, indent):
    result = await add(json.dumps([{"to": 1}, {"to": 2}], indent=indent), "send")
    assert (result.status, "jq -c '.[]'" in result.err, await raw.dbsize()) == (2, True, 0)


async def test_a_file_past_the_limit_is_refused(add, monkeypatch):
    monkeypatch.setattr("oneunit_redis.cli.json_input.MAX_BULK_BYTES", 10)
    assert "Split it" in (await add(LINES, "send")).err


async def test_a_server_that_fills_up_midway_is_told_with_the_line_to_go_on_from(add, start_server, own):
    server = start_server("--maxmemory", "2500kb")
    result = await add(f'"{"x" * 500}"\n' * 6000, "send", "--url", server.url)
    added = await own(create_queue("mail", server.url)).count()
    assert (result.status, 0 < added < 6000) == (1, True)
    assert f"The lines before {added + 1} were added" in result.err


async def test_a_job_with_its_own_timestamp_is_new_once(cli):
    command = ("add", "mail", "send", "--opts", '{"timestamp": 5, "deduplication": {"id": "d"}}', "--json")
    assert [(await cli(*command)).json()["added"] for _ in range(2)] == [1, 0]


async def test_jobs_get_no_rule_that_would_trim_the_queues_history(cli, mail):
    await cli("add", "mail", "send")
    assert {"removeOnComplete", "removeOnFail"}.isdisjoint((await mail.getJob("1")).opts)


async def test_an_add_whose_reply_is_lost_in_a_long_outage_is_settled_and_stored_once(
    add, server, mail, proxy, monkeypatch
):
    await mail.add("loads the script")
    notes = []
    monkeypatch.setattr("oneunit_redis.cli.add.note", lambda line: (notes.append(line), proxy.retarget(server.port)))
    real = Queue.addBulk

    with SilentServer() as silent:

        async def add_bulk(queue, jobs):
            await queue.count()  # Opens the connection that will be cut.
            proxy.drop_reply(b"zo\xc3\xab")
            proxy.retarget(silent.port)
            return await real(queue, jobs)

        monkeypatch.setattr(Queue, "addBulk", add_bulk)
        result = await add(LINES, "send", "--url", f"{proxy.url}?socket_timeout=2")
    assert (result.out, len(notes), await mail.count()) == ("Added 2 jobs\n", 1, 3)


async def test_a_whole_number_with_a_point_is_an_integer_in_the_options_only(add, mail):
    line = '{"name": "send", "data": 2.0, "opts": {"attempts": 5.0, "backoff": {"type": "fixed", "delay": 1e3}}}'
    assert (await add(line)).status == 0
    job = await mail.getJob("1")
    assert (repr(job.data), job.attempts, job.opts["backoff"]["delay"]) == ("2.0", 5, 1000)


async def test_an_empty_name_and_an_argument_in_another_encoding_are_refused(cli, add, raw):
    results = [await add('{"name": "", "data": 1}'), await cli("add", "mail", ""), await add("1", "")]
    assert [(result.status, "must not be empty" in result.err) for result in results] == [(2, True)] * 3
    result = await cli("add", "mail", "send", '"caf\udce9"')  # This is how Python reads Latin-1 from a UTF-8 shell.
    assert (result.status, "not UTF-8" in result.err, await raw.dbsize()) == (2, True, 0)


async def test_a_lines_context_adds_to_the_one_for_all_lines(add, mail):
    line = '{"name": "send", "opts": {"context": {"tenant": "acme"}}}'
    assert (await add(line, "--opts", '{"context": {"region": "eu", "tenant": "none"}}')).status == 0
    assert (await mail.getJob("1")).opts["context"] == {"region": "eu", "tenant": "acme"}
