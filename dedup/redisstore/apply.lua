-- Applies one verb, with one TTL in ms, to each key. ARGV holds those two, and
-- then for each key the head of the owner's claim ("c1:<owner>:") and a new value.
--
-- Behind a sharding proxy a call with several keys may reach the wrong server,
-- so only a call with one key may take a missing record for absent.
local verb, ttl, alone = ARGV[1], ARGV[2], #KEYS == 1
local bareDone = '7301'
local pcall = redis.pcall

local function written(result)
  return type(result) == 'table' and result.err and result or 1
end

local function apply(key, found, head, value)
  if type(found) == 'table' then
    if verb == 'forget' and found.err:find('^WRONGTYPE') then return written(pcall('DEL', key)) end
    return found
  end
  local held = found == head or found and found:sub(1, #head) == head
  local absent = alone and not found

  if verb == 'complete' then
    if held or absent or found and (found == bareDone and value == bareDone or found:sub(1, #head) == 'd' .. head:sub(2)) then
      return written(pcall('SET', key, value, 'PX', ttl))
    end
  elseif verb == 'renew' then
    if held then return written(pcall('PEXPIRE', key, ttl)) end
  elseif verb == 'release' then
    if held then return written(pcall('DEL', key)) end
  elseif verb == 'claim' then
    if held or absent then return written(pcall('SET', key, value, 'PX', ttl)) end
    return { found, 0 }
  elseif verb == 'read' then
    if found then return { found, redis.call('PTTL', key) } end
  elseif verb == 'forget' then
    if found and not (found:find('^c1:%x+:') and found:sub(#head, #head) == ':') then return written(pcall('DEL', key)) end
  end
  return 0
end

local replies = {}
for i, key in ipairs(KEYS) do
  replies[i] = apply(key, pcall('GET', key), ARGV[2 * i + 1], ARGV[2 * i + 2])
end
return replies
