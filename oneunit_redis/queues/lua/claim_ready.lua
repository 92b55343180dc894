--[[
  Takes up to `want` jobs from "wait" and "prioritized" and starts them, at the place where it is included. It appends
  them to the list `jobs`, and sets `more` to whether others may be waiting. It ignores the queue's own limits.

  A claimed job is a list. If a job has only the six fields that every add writes, and perhaps its group's entry, the
  list is those six values and then the id. For any other job it is the hash's fields and values, with "id" among them,
  and a later field replaces an earlier one. A small job's list is joined into one string, as Redis is slow to turn a
  table into a reply. Between its items goes the worker's `boundary`, which is random and is not valid UTF-8.

  Takes from prelude: rcall, base, intString, serverNow. From groups: groupsOf. From groups_share: turnsAhead.
  From step_context: token, now, isBrief, newList, hasGroups, the worker's settings and the keys.
  From claim_jobs: want, jobs, more.
  Defines: count, which is how many jobs it took, and deferred, which is how many of those have a deferred failure.
]]
--- @include "prelude"
--- @include "step_context"
--- @include "groups"
local claimedIds, count, deferred, bytesLeft = newList(want), 0, 0, maxBytes
local lockedUntil, find, concat = intString(serverNow() + lockDuration), string.find, table.concat
-- Reading the six fields by name is quicker, but it is tried only until one job turns out to have others.
local expectsPlain = true
-- `diverted` counts the jobs that their groups took back. Jobs in a row often have the same options.
local groups, diverted, ungroupedOpts = nil, 0, nil

-- Each round reads a page of ids from one source. The groups' share of the starts comes first. "prioritized" is read
-- only once "wait" is empty, so the grouped jobs that Node has added are all moved to their turns before it.
-- A busy worker mostly replaces one job at a time. The source "next" makes that job active with one command.
local source = hasGroups and "share" or isBrief and want == 1 and "next" or "wait"
local page, before, alreadyActive = want, #jobs, 0
repeat
  -- A read takes one id more than is wanted, to learn whether any job is left. After "next", one is assumed to be.
  local fromWait, room, bound, ids = source == "wait" or source == "next", page - count, nil, nil
  if source == "next" then
    ids = {rcall("RPOPLPUSH", waitKey, activeKey) or nil}
  elseif fromWait then
    bound = room == 1 and "-2" or intString(-room - 1)
    ids = rcall("LRANGE", waitKey, bound, "-1")
  elseif source == "prioritized" then
    ids = rcall("ZRANGE", prioritizedKey, "0", intString(room))
  else
--- @include "groups_share"
    ids = turnsAhead(base, want)
  end
  local found, used, divertedBefore = #ids, 0, diverted
  local mayStartTurns = hasGroups and found > 0 and not fromWait and groupsOf(base, true).mayStartTurns()
  while used < found and count < want and bytesLeft > 0 do
    used = used + 1
    local id = ids[fromWait and found + 1 - used or used]
    local key, job, size, starts, opts = base .. id, nil, 0, "1", ungroupedOpts
    local fieldCount = expectsPlain and redis.pcall("HLEN", key)
    if fieldCount == 6 then
      job = rcall("HMGET", key, "name", "data", "opts", "timestamp", "delay", "priority")
      expectsPlain = job[1] and job[2] and job[3] and job[4] and job[5] and job[6]
        and (job[3] == opts or not find(job[3], '"group"', 1, true))
      if expectsPlain then ungroupedOpts = job[3] end
    elseif fieldCount == 7 and mayStartTurns then -- The seventh is a grouped job's entry, which no worker needs.
      job = rcall("HMGET", key, "name", "data", "opts", "timestamp", "delay", "priority", "gk")
      expectsPlain = job[1] and job[2] and job[3] and job[4] and job[5] and job[6] == "0" and job[7]
    else
      expectsPlain = false
    end

    if expectsPlain then
      job[7], size = id, #job[1] + #job[2] + #job[3]
    else
      -- Neither a marker that BullMQ 4 left in the list, nor a key of another type, is a job.
      job = not find(id, "^0:") and redis.pcall("HGETALL", key)
      if job and job.err then job = nil end
      local length, isDeferred = job and #job or 0, false
      for at = 2, length, 2 do
        local field, value = job[at - 1], job[at]
        if field == "ats" then
          starts = intString((tonumber(value) or 0) + 1)
        elseif field == "opts" then
          opts = value
        elseif field == "defa" then
          isDeferred = true
        end
        size = size + #value
      end
      if opts ~= ungroupedOpts and not find(opts, '"group"', 1, true) then
        ungroupedOpts = opts
      elseif opts ~= ungroupedOpts then
        groups = groups or groupsOf(base)
        if not groups.admit(id, job, not fromWait) then job, diverted = nil, diverted + 1 end
      end
      if job then
        job[length + 1], job[length + 2] = "id", id
        job[length + 3], job[length + 4] = "ats", starts
        if isDeferred then deferred = deferred + 1 end
      end
    end

    bytesLeft = bytesLeft - size
    if job then
      rcall("SET", key .. ":lock", token, "PXAT", lockedUntil)
      if workerName then
        rcall("HSET", key, "processedOn", now, "ats", starts, "pb", workerName)
      else
        rcall("HSET", key, "processedOn", now, "ats", starts)
      end
      rcall("XADD", eventsKey, "*", "event", "active", "jobId", id, "prev", "waiting")
      count = count + 1
      jobs[before + count], claimedIds[count] = size < 4096 and concat(job, boundary) or job, id
    end
  end

  more = used < found or found > room or diverted > divertedBefore
  if source == "next" then
    if count < found then rcall("LPOP", activeKey) end -- The id was not a job's, or its group has taken it back.
    more, alreadyActive = found > 0, count
  elseif fromWait then
    if used > 0 then rcall("LTRIM", waitKey, "0", used == room and bound or intString(-used - 1)) end
  elseif source == "share" then
    if used > 0 then rcall("ZREM", prioritizedKey, unpack(ids, 1, used)) end
  else
    if used > 0 then rcall("ZREMRANGEBYRANK", prioritizedKey, "0", intString(used - 1)) end
    if not more and count < want then rcall("DEL", base .. "pc") end
  end
  if groups and groups.changed[1] then
    groups.save()
    hasGroups = groups.flag
  end
  local isDone = diverted == divertedBefore or diverted >= 200 or count == want or bytesLeft <= 0
  if source == "share" or fromWait and not more then
    source, isDone = fromWait and "prioritized" or "wait", false
  else
    source, page = "wait", want + 50
  end
until isDone
-- "next" claims the only job that is wanted, so either every claimed job is active already or none is.
if count > alreadyActive then rcall("LPUSH", activeKey, unpack(claimedIds, 1, count)) end
