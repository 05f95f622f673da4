-- Applies the verb to records that may be in buckets. KEYS holds each record's key and
-- bucket. After the verb and the TTL, ARGV says whether to fill buckets and whether this
-- is known to be every key's server, and then holds a head, a value and a fingerprint
-- for each record.
--
-- Naming both keys makes Cluster refuse the call while their slot is split between nodes.
local KEYS, ARGV = KEYS, ARGV
local fill, rightServer, retention = ARGV[3] == '1', ARGV[4] == '1', tonumber(ttl)

local function applyToBoth(key, bucket, head, value, fingerprint)
  -- Where there is no bucket, a store that fills none needs no further permissions.
  if not fill and call('PTTL', bucket) == -2 then return apply(key, try('GET', key), head, value, rightServer) end

  local expiry, offset, stale, ends = find(bucket, fingerprint)
  local remembered = expiry > 0 and expiry > now()
  if verb == 'claim' and rightServer and not remembered and call('SET', key, value, 'NX', 'PX', ttl) then return 1 end

  local found = try('GET', key)
  if not (found or rightServer) then return 0 end
  if remembered then
    if type(found) == 'string' and found:find('^c1:') then
      call('DEL', key) -- It was claimed by a store that had yet to learn of the buckets.
      found = false
    end
    if verb == 'forget' then erase(bucket, offset) end
    if verb == 'read' and not found then return { bareDone, expiry - now() } end
    found = found or bareDone
  end

  if fill and value == bareDone and (not found or type(found) == 'string' and mayComplete(found, head, value)) then
    remember(bucket, fingerprint, retention, offset, stale, ends)
    call('DEL', key)
    return 1
  end
  return apply(key, found, head, value, true)
end

local replies = {}
for i = 1, #KEYS / 2 do
  local ok, reply = pcall(applyToBoth, KEYS[2 * i - 1], KEYS[2 * i], ARGV[3 * i + 2], ARGV[3 * i + 3], ARGV[3 * i + 4])
  replies[i] = ok and reply or { err = reply.err or reply }
end
return replies
