--[[
  Ends the request's attempts in order, at the place where it is included. Every attempt that a worker reports ends
  here. It leaves what BullMQ's scripts would, but the common endings share one call to Redis wherever a command takes
  many values. When isBrief is true, its first write is an LREM, which a full server allows.

  Each ending is six items of the request: kind, id, lock token, value, retention and details.
    kind       "completed", "failed", "retry", "postponed" or "handed back"
    value      the result or the reason for the failure; false if it is in ARGV
    retention  a rule for keep_rules.lua, whose fourth item is true if it is the worker's and replaces the default;
               or, for a completed job with default retention, the length of its data and result; or false
    details    {stacktrace?, attempts?, delay?, lifo?, deadLetter?} for "failed", "retry" and "postponed"; or false

  Takes from prelude: rcall, base, intString, serverNow, runWhenFull.
  From step_context: request, HEAD, now, isBrief, newList, the settings and the keys.
  From keep_rules: applyKeepRule. From job_size: estimateJob, measureJob.
  From end_with_bullmq: endWithBullMQ. From delay_retry: delayRetry. From groups: groupsOf.
  From groups_regroup: regroup.
  Defines:
    refused         {position from 0, BullMQ's code or an error's text, …} for the endings that were refused, or false
    mayHaveDrained  whether the last ending that was stored finished its job in a batch. BullMQ's script would have
                    written the event "drained" by itself, and a batch leaves that to finish_and_claim.lua.
    endedGrouped    whether a job of a group has finished
]]
--- @include "prelude"
--- @include "step_context"
--- @include "keep_rules"
--- @include "groups"
local refused, mayHaveDrained, endedGrouped = false, false, false
if #request > HEAD then
--- @include "job_size"
  local count = (#request - HEAD) / 6
  local ids, lockKeys, sideKeys = newList(count), newList(count), newList(2 * count + 2)
  for index = 1, count do
    local id = request[HEAD + 6 * index - 4]
    ids[index], lockKeys[index] = id, base .. id .. ":lock"
    sideKeys[2 * index + 1], sideKeys[2 * index + 2] = base .. id .. ":dependencies", base .. id .. ":logs"
  end
  -- Most jobs have neither children nor logs, and one call shows that for all of them. Children's results count only
  -- towards the history's size, so for those the first job stands for the rest. The set "stalled" is mostly empty too.
  local stalledKey = base .. "stalled"
  sideKeys[1], sideKeys[2] = stalledKey, base .. ids[1] .. ":processed"
  local existing = rcall("EXISTS", unpack(sideKeys))
  local anyStalled = existing > 0 and rcall("EXISTS", stalledKey) == 1
  local anySideKeys = existing > (anyStalled and 1 or 0)
  local lockTokens = rcall("MGET", unpack(lockKeys))

  -- When handlers are quick, the endings are those of the oldest active jobs, in order. One LTRIM then takes the batch
  -- out of the active list, in place of an LREM for each job. A brief step needs its LREM as the first write.
  local inOrder = count > 6 and not isBrief
  if inOrder then
    local oldest = rcall("LRANGE", activeKey, intString(-count), "-1")
    for index = 1, count do inOrder = inOrder and ids[index] == oldest[count + 1 - index] end
  end

  -- A plain job has the six fields that every add writes and those of its claim, so its length shows that it has no
  -- other. That is quicker than reading them, but it is tried only until one job turns out not to be plain.
  local plainLength = not hasGroups and (workerName and 9 or 8)
  -- The batch is the endings from `first` on, whose shared writes are still to be made. Those that finished have the
  -- same state and rule, and `finished` lists {time, id, …} for them.
  local first, finished, finishedLength, batchState, batchRule, lastScores = 1, newList(2 * count), 0, nil, false, nil
  local historyIds, historyCount, historyBytes = newList(count), 0, 0
  -- On a queue with groups: the entries of the jobs that have finished, and the ids of those that will run again.
  local groupEntries, unfinishedIds

  -- The round after the last ending has no `id`, and only writes the batch.
  for index = 1, count + 1 do
    local at, id = HEAD + 6 * index, ids[index]
    local kind, lockToken, retention, details = request[at - 5], request[at - 3], request[at - 1], request[at]
    local value, rule = request[at - 2] or ARGV[1 + index], retention and type(retention) == "table" and retention
    local key, finishes = id and base .. id, kind == "completed" or kind == "failed"
    local groupEntry, parentKey, deduplicationId, madeBefore, deferredFailure, progress, stacktrace, steps

    -- 1. Decide whether the ending joins a batch. BullMQ's script takes the others. It also sets up the meta key of a
    -- new queue, and says why an ending is refused.
    local batched = (kind == "completed" or kind == "failed" and not details.deadLetter
      or kind == "retry" and details.delay) and maxEvents and lockTokens[index] == lockToken
    if batched and not (plainLength and redis.pcall("HLEN", key) == plainLength) then
      -- Each field costs time. The first shows that the job exists, which a grouped job's entry does as well.
      batched, parentKey, deduplicationId, madeBefore, deferredFailure, progress, stacktrace, steps =
        unpack(redis.pcall("HMGET", key, hasGroups and "gk" or "timestamp", "parentKey", "deid", "atm", "defa",
          "progress", "stacktrace", "steps"))
      plainLength, groupEntry = false, hasGroups and batched
      batched = batched or hasGroups and redis.pcall("HEXISTS", key, "timestamp") == 1
    end
    if batched and finishes then
      -- A child that fails its parent sets "defa". Only a failure clears that, and a failure leaves a stack trace.
      local mayHaveChildren = anySideKeys or deferredFailure or stacktrace or madeBefore
      -- BullMQ's script refuses a job with unfinished children, moves a parent, and adds the job that waits behind a
      -- deduplicated one.
      batched = not (mayHaveChildren and rcall("EXISTS", key .. ":dependencies", key .. ":unsuccessful") > 0
        or parentKey and (kind == "failed" or rcall("SCARD", parentKey .. ":dependencies") < 2)
        or deduplicationId and rcall("EXISTS", base .. "dn:" .. deduplicationId) == 1)
      if batched and maxMetrics and not (finishedLength > 0 and kind == batchState) then
        local previous = rcall("HGET", base .. "metrics:" .. kind, "prevTS") -- It also starts each minute's metrics.
        batched = previous and math.floor(previous / 60000) == math.floor(serverNow() / 60000)
      end
    end
    batched = batched and (inOrder or rcall("LREM", activeKey, "-1", id) == 1)

    -- 2. Make the shared writes of the batch so far, unless this ending belongs with it.
    local belongs = batched and (not finishes or finishedLength == 0 or kind == batchState and (rule == batchRule
      or rule and batchRule and rule[1] == batchRule[1] and rule[2] == batchRule[2] and rule[3] == batchRule[3]))
    if not belongs and first < index then
      if inOrder then rcall("LTRIM", activeKey, "0", intString(first - index - 1)) end
      if anyStalled then rcall("SREM", stalledKey, unpack(ids, first, index - 1)) end
      rcall("DEL", unpack(lockKeys, first, index - 1))
      if lastScores then
        rcall("ZADD", markerKey, rcall("ZRANGE", delayedKey, "0", "0", "WITHSCORES")[2] / 0x1000, "1")
      end
      if finishedLength > 0 then
        rcall("ZADD", base .. batchState, unpack(finished, 1, finishedLength))
        if batchRule then
          local finishedIds = newList(finishedLength / 2)
          for position = 2, finishedLength, 2 do finishedIds[position / 2] = finished[position] end
          applyKeepRule(batchState, batchRule, finishedIds)
        end
        if maxMetrics then
          rcall("HINCRBY", base .. "metrics:" .. batchState, "count", intString(finishedLength / 2))
        end
      end
      first, finishedLength, lastScores = index, 0, nil
    end
    if not id then break end

    -- 3. Make the ending's own writes.
    local ended, made = true, madeBefore and intString((tonumber(madeBefore) or 0) + 1) or "1"
    if not batched then
--- @include "end_with_bullmq"
      runWhenFull()
      first, inOrder = index + 1, false
      groupEntry = hasGroups and finishes and redis.pcall("HGET", key, "gk")
      -- One damaged job must not hold up the others.
      local ran, code = pcall(endWithBullMQ, kind, id, lockToken, value, details)
      ended = ran and code >= 0
      if not ended then
        refused = refused or {}
        refused[#refused + 1] = index - 1
        refused[#refused + 1] = ran and code or tostring(type(code) == "table" and code.err or code)
      elseif rule then
        applyKeepRule(kind, rule, {id})
      end
    elseif not finishes then
--- @include "delay_retry"
      rcall("HSET", key, "atm", made, "failedReason", value, "stacktrace", details.stacktrace, "delay", details.delay)
      lastScores = lastScores or {}
      delayRetry(id, details.delay, lastScores)
    else
      batchState, batchRule, finishedLength = kind, rule, finishedLength + 2
      finished[finishedLength - 1], finished[finishedLength] = now, id
      if deduplicationId then
        local deduplicationKey = base .. "de:" .. deduplicationId
        local ttl = rcall("PTTL", deduplicationKey)
        if ttl == 0 or ttl == -1 and rcall("GET", deduplicationKey) == id then rcall("DEL", deduplicationKey) end
      end
      if kind == "failed" then
        rcall("HSET", key, "atm", made, "failedReason", value, "stacktrace", details.stacktrace, "finishedOn", now)
        if deferredFailure then rcall("HDEL", key, "defa") end
        rcall("XADD", eventsKey, "*", "event", "failed", "jobId", id, "failedReason", value, "prev", "active")
        if tonumber(made) >= details.attempts then
          rcall("XADD", eventsKey, "*", "event", "retries-exhausted", "jobId", id, "attemptsMade", made)
        end
      else
        if parentKey and rcall("SREM", parentKey .. ":dependencies", key) == 1 then
          rcall("HSET", parentKey .. ":processed", key, value)
        end
        rcall("HSET", key, "atm", made, "returnvalue", value, "finishedOn", now)
        rcall("XADD", eventsKey, "*", "event", "completed", "jobId", id, "returnvalue", value, "prev", "active")
      end
    end

    -- 4. Note the job for the event "drained", for its group and for retention.
    if ended then mayHaveDrained = batched and finishes end
    if ended and finishes and groupEntry then
      groupEntries = groupEntries or newList(count)
      groupEntries[#groupEntries + 1] = groupEntry
    elseif ended and hasGroups and not finishes then
      unfinishedIds = unfinishedIds or newList(count)
      unfinishedIds[#unfinishedIds + 1] = id
    end
    if ended and rule then
      -- The field "wr" tells sweep.lua that this finish came under a worker's rule.
      if rule[4] and rcall("EXISTS", key) == 1 then rcall("HSET", key, "wr", now) end
    elseif ended and retention then
      local holdsMore = not batched or anySideKeys or progress or stacktrace or steps
      historyBytes = historyBytes + (holdsMore and measureJob(key) or estimateJob(retention))
      historyCount = historyCount + 1
      historyIds[historyCount] = id
    end
  end

  if groupEntries then
    endedGrouped = true
    groupsOf(base).finish(groupEntries)
  end
  if unfinishedIds then
--- @include "groups_regroup"
    regroup(base, unfinishedIds, false)
  end
  if historyCount > 0 then -- history.lua describes this list.
    rcall("RPUSH", base .. "meta:history:new", now .. " " .. intString(historyBytes - historyBytes % 1) .. " "
      .. intString(historyCount) .. " " .. cjson.encode(historyIds))
  end
end
