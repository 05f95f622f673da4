-- Makes the notice KEYS[1] last for at least ARGV[1] ms, and returns its age in ms.
-- Its value is the time at which it was put up.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- These fail now, before other stores are told of buckets, if the user may not run them.
redis.call('GETRANGE', KEYS[1], 0, 0)
redis.call('SETRANGE', KEYS[1], 0, '')
-- So does this, or work would run and then have nowhere to be recorded.
if struct.size('l') < 8 then return redis.error_reply('ERR Compact needs a 64-bit server') end

local since = math.min(tonumber(redis.call('GET', KEYS[1]) or now), now)
redis.call('SET', KEYS[1], since, 'PX', math.max(redis.call('PTTL', KEYS[1]), ARGV[1]))
return now - since
