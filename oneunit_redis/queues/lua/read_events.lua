--[[
  Reads a page of the event stream that is bounded in bytes. XREAD and XRANGE can only be bounded by a count.

  KEYS     the queue's meta key, and its base
  ARGV[1]  the id after which to start
  ARGV[2]  the most bytes to return. A page has at least one event, whatever its size.

  Reply: {1 if the stream has nothing at or before that id, else 0, the events, the newest id or nil}
    The newest id is given, and the events are left out, if the whole stream fits in a page. The caller then reads
    them with a plain command, which costs Redis a sixth as much as passing them through Lua.

  From prelude: rcall, base.
]]
--- @idempotent
--- @include "prelude"

local MAX_EVENTS, EVENTS_PER_CALL = 2000, 20
local stream, after, bytesLeft = base .. "events", ARGV[1], tonumber(ARGV[2])
local trimmed = #rcall("XRANGE", stream, "-", after, "COUNT", "1") == 0 and 1 or 0

local size = redis.pcall("MEMORY", "USAGE", stream, "SAMPLES", "0") -- A host may forbid this command.
local newest = type(size) == "number" and size <= bytesLeft and rcall("XREVRANGE", stream, "+", "-", "COUNT", "1")[1]
if newest then return {trimmed, {}, newest[1]} end

local page = {}
repeat
  local events = rcall("XRANGE", stream, "(" .. after, "+", "COUNT", EVENTS_PER_CALL)
  for _, event in ipairs(events) do
    for _, text in ipairs(event[2]) do bytesLeft = bytesLeft - #text end
    if bytesLeft < 0 and #page > 0 then return {trimmed, page, false} end
    page[#page + 1], after = event, event[1]
  end
until #events < EVENTS_PER_CALL or #page >= MAX_EVENTS
return {trimmed, page, false}
