-- What each verb does to a key, given what GET has found there. Both scripts start with
-- this. A call has one verb and one TTL in ms. A head is "c1:<owner>:".
--
-- Behind a sharding proxy a call with several records may reach the wrong server,
-- so a missing record is taken for absent only if the server is known to be right.
local verb, ttl = ARGV[1], ARGV[2]
local bareDone = '7301'
local try = redis.pcall

local function written(result)
  return type(result) == 'table' and result.err and result or 1
end

local function mayComplete(found, head, value)
  if found == head or found == bareDone and value == bareDone then return true end
  local start = found:sub(1, #head)
  return start == head or start == 'd' .. head:sub(2)
end

local function apply(key, found, head, value, rightServer)
  if type(found) == 'table' then
    if verb == 'forget' and found.err:find('^WRONGTYPE') then return written(try('DEL', key)) end
    return found
  end
  local held = found == head or found and found:sub(1, #head) == head
  local absent = rightServer and not found

  if verb == 'complete' then
    if absent or found and mayComplete(found, head, value) then return written(try('SET', key, value, 'PX', ttl)) end
  elseif verb == 'renew' then
    if held then return written(try('PEXPIRE', key, ttl)) end
  elseif verb == 'release' then
    if held then return written(try('DEL', key)) end
  elseif verb == 'claim' then
    if held or absent then return written(try('SET', key, value, 'PX', ttl)) end
    return { found, 0 }
  elseif verb == 'read' then
    if found then return { found, redis.call('PTTL', key) } end
  elseif verb == 'forget' then
    if found and not (found:find('^c1:%x+:') and found:sub(#head, #head) == ':') then return written(try('DEL', key)) end
  end
  return 0
end
