--[[
  Adds jobs: one, several that were added at the same time, a bulk, or flows.

  KEYS     the queue's meta key, and its base
  ARGV[1]  MessagePack of {allOrNothing, maxLength, maxEvents, version, allSeries}, where false stands for none.
           add_jobs.lua describes allSeries. A repeated series may be given as the first one's position, from 1.
  ARGV[2]  the jobs' options as JSON, if the jobs are plain (add_plain.lua), and otherwise ""
  ARGV[3]  the jobs' priority, if they are plain, or plain but for their groups (groups_add.lua), and otherwise ""
  ARGV[4…] the name and the data of each job

  Reply    That of addPlainJobs or addGroupedJobs, if one of them has added the jobs.
           Otherwise that of addJobs, and then "groups" if the queue has groups, and "abandoned" if the caller should
           finish another producer's staged bulk.
           With allOrNothing, a refusal is {code, the job's index from 0}, and nothing has been written.
  Codes    -5 the parent is missing, -7 the job has another parent, -100 the queue is at maxLength,
           -101 the group is at its max_length

  Takes    from prelude: rcall, base, unpackBytes, intString, serverNow; from add_store: selectQueue;
           from add_meta: writeMeta; from add_jobs: addJobs; from add_check: findRefusals; from groups: groupsOf;
           from add_plain: addPlainJobs; from groups_add: addGroupedJobs
]]
--- @exactly-once
--- @include "add_plain"
-- Lua makes every function anew on each call, and making those below takes longer than adding a plain job.
local plainReply = ARGV[2] ~= "" and addPlainJobs(KEYS[#KEYS], ARGV[2], ARGV[3], ARGV, 3)
if plainReply then return plainReply end

--- @include "prelude"
--- @include "groups"
local allOrNothing, maxLength, maxEvents, version, allSeries = unpack(unpackBytes(ARGV[1]))
if ARGV[2] == "" and ARGV[3] ~= "" then
--- @include "groups_add"
  plainReply = addGroupedJobs(allSeries[1], ARGV, 3)
  if plainReply then return plainReply end
end

--- @include "add_store"
--- @include "add_meta"
--- @include "add_jobs"
local mayBeRefused, refusals = maxLength, nil
for at = 1, #allSeries do
  if type(allSeries[at]) == "number" then allSeries[at] = allSeries[allSeries[at]] end
  local options = allSeries[at]
  mayBeRefused = options.groups and groupsOf(options.queue or base).load(options.groups) or options.parentKey
    or mayBeRefused
end
if mayBeRefused then
--- @include "add_check"
  refusals = findRefusals(allSeries, maxLength, allOrNothing)
  local index, code = next(refusals)
  if code and allOrNothing then return {code, index - 1} end
end

local stagedDue, hasGroups = selectQueue(base)
writeMeta(maxEvents, version)
local reply = addJobs(allSeries, ARGV, 3, nil, refusals)

if hasGroups then reply[#reply + 1] = "groups" end
if stagedDue and tonumber(stagedDue) < serverNow() then
  rcall("HSET", base .. "meta", "stagedDue", intString(serverNow() + 10000)) -- One caller is enough.
  reply[#reply + 1] = "abandoned"
end
return reply
