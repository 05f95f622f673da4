-- Applies the verb to each key. After the verb and the TTL, ARGV holds for each key
-- the head of the owner's claim and a new value.
local replies = {}
for i, key in ipairs(KEYS) do
  replies[i] = apply(key, try('GET', key), ARGV[2 * i + 1], ARGV[2 * i + 2], #KEYS == 1)
end
return replies
