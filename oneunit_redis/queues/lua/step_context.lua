--[[
  Reads the request that finish_and_claim.lua describes, and the queue's settings.

  Takes from prelude: rcall, base, unpackBytes, intString, serverNow.
  Reads KEYS[1], the queue's meta key, and ARGV[1], the request.
  Defines:
    the request  request, whose endings follow its first HEAD items; token, wanted and serial
    the worker   lockDuration, maxBytes, boundary, workerName, workerLimiter and maxMetrics
    the queue    isPaused, maxActive, rateLimit, maxEvents, lastResend and hasGroups
    its keys     metaKey, eventsKey, markerKey, waitKey, activeKey, delayedKey and prioritizedKey
    now, isBrief and newList
]]
--- @include "prelude"
local request, HEAD = {unpackBytes(ARGV[1])}, 9
local token, wanted, serial, lockDuration, maxBytes, boundary, workerName, workerLimiter, maxMetrics =
  unpack(request, 1, HEAD)

-- The time is text, as Redis formats a number anew, and slowly, for each command that gets it.
local now = intString(serverNow())

local metaKey, eventsKey, markerKey = KEYS[1], base .. "events", base .. "marker"
local waitKey, activeKey = base .. "wait", base .. "active"
local delayedKey, prioritizedKey = base .. "delayed", base .. "prioritized"

local isPaused, maxActive, rateLimit, maxEvents, lastResend, hasGroups =
  unpack(rcall("HMGET", metaKey, "paused", "concurrency", "max", "opts.maxLenEvents", "lastResend", "groups"))

-- A brief step only replaces a few jobs, and uses the fewest commands. It does not trim the events, which Redis does by
-- whole nodes of about 100, or set the marker, which the add of each waiting job has already done. In every eighth
-- millisecond no step is brief, so both are still done often.
local isBrief = wanted > 0 and wanted <= 8 and #request == HEAD + 6 * wanted and serial > 0 and serverNow() % 8 > 0

-- Returns an empty list with room for `size` items. Lua would otherwise rebuild the list each time that it doubles.
local function newList(size)
  return size <= 4 and {nil, nil, nil, nil} or {unpack(KEYS, -size, -1)}
end
