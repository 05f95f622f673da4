-- Applies one operation for each key. ARGV holds four values for each: the verb,
-- the head of the owner's claim ("c1:<owner>:"), a TTL in ms, and a new value.
--
-- Behind a sharding proxy a call with several keys may reach the wrong server,
-- so only a call with one key may take a missing record for absent.
local alone = #KEYS == 1
local bareDone = '7301'

local function write(...)
  local result = redis.pcall(...)
  return type(result) == 'table' and result.err and result or 1
end

local function apply(key, verb, head, ttl, value)
  local found = redis.pcall('GET', key)
  if type(found) == 'table' then
    if verb == 'forget' and found.err:find('^WRONGTYPE') then return write('DEL', key) end
    return found
  end
  local held = found and found:sub(1, #head) == head
  local absent = alone and not found

  if verb == 'complete' then
    if held or absent or found and (found == bareDone and value == bareDone or found:sub(1, #head) == 'd' .. head:sub(2)) then
      return write('SET', key, value, 'PX', ttl)
    end
  elseif verb == 'renew' then
    if held then return write('PEXPIRE', key, ttl) end
  elseif verb == 'release' then
    if held then return write('DEL', key) end
  elseif verb == 'claim' then
    if held or absent then return write('SET', key, value, 'PX', ttl) end
    return { found, 0 }
  elseif verb == 'read' then
    if found then return { found, redis.call('PTTL', key) } end
  elseif verb == 'forget' then
    if found and not (found:find('^c1:%x+:') and found:sub(#head, #head) == ':') then return write('DEL', key) end
  end
  return 0
end

local replies = {}
for i = 1, #KEYS do
  replies[i] = apply(KEYS[i], ARGV[4 * i - 3], ARGV[4 * i - 2], ARGV[4 * i - 1], ARGV[4 * i])
end
return replies
