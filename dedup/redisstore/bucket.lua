-- A bucket is a hash table of done keys, held in one string. It is a header and then
-- pages of equal width. A page fills from its start with entries, each a fingerprint
-- and a time of expiry, and the rest of it is zeros. docs/formats.md has the details.
local version, headerFormat, headerSize = 1, '>BI3I2I2I6I6', 20
local fingerprintSize, entrySize = 10, 16
local vacancy = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0'
local call, pack, unpack = redis.call, struct.pack, struct.unpack
local byte, search, sub = string.byte, string.find, string.sub

local clock
local function now()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return clock
end

-- The salt changes with each rebuild, so that nobody can choose keys that crowd one page.
local function pageOf(fingerprint, pages, salt)
  return unpack('>I4', fingerprint) * salt % 4294967291 % pages
end

-- Returns the expiry of a fingerprint's entry, or 0; the offset of that entry, or else
-- of a vacancy in its page, if there is one; when the bucket is due for a rebuild; and
-- when it expires.
local function find(bucket, fingerprint)
  local header = call('GETRANGE', bucket, '0', '19')
  if header == '' then return 0 end
  if #header < headerSize or byte(header) ~= version then error('WRONGTYPE not a bucket of this release', 0) end
  local _, pages, width, salt, stale, ends = unpack(headerFormat, header)
  local start = headerSize + pageOf(fingerprint, pages, salt) * width * entrySize
  local page = call('GETRANGE', bucket, start, start + width * entrySize - 1)
  local at = search(page, fingerprint, 1, true)
  if at then return unpack('>I6', page, at + fingerprintSize), start + at - 1, stale, ends end
  -- The zeros may begin within the last entry.
  at = search(page, vacancy, 1, true)
  return 0, at and start + at - 1 + (1 - at) % entrySize, stale, ends
end

-- After a long pause every bucket is due at once. So that a call does not hold Redis up, it
-- puts off the rebuilds that can wait once it has read this many bytes for others.
local allowance = 262144

local function liveEntries(bucket)
  local value, entries, count, time = call('GET', bucket) or '', {}, 0, now()
  allowance = allowance - #value
  for at = headerSize + 1, #value, entrySize do
    if unpack('>I6', value, at + fingerprintSize) > time then
      count = count + 1
      entries[count] = sub(value, at, at + entrySize - 1)
    end
  end
  return entries
end

-- Estimates, from a sample, when half of the entries will have expired.
local function halfLife(entries)
  local sample = {}
  for i = 1, math.min(math.ceil(#entries / 4), 9) do
    sample[i] = unpack('>I6', entries[math.random(#entries)], 1 + fingerprintSize)
  end
  table.sort(sample)
  return sample[math.ceil(#sample / 2)]
end

-- Writes a bucket afresh, with one more entry, without those that have expired, and
-- with some room in each page. This is how a bucket both grows and shrinks.
local function rebuild(bucket, entry, ends)
  if struct.size('l') < 8 then error('ERR Compact needs a 64-bit server', 0) end
  local entries = liveEntries(bucket)
  entries[#entries + 1] = entry
  -- A look-up reads one page, so short pages are quick, and spare room saves rebuilds.
  -- Both cost memory, of which a small bucket already spends much on its own key.
  local perPage, spare = 10, 1 / 3
  if #entries < 128 then perPage, spare = 24, 1 / 4 end
  local count = math.ceil(#entries / perPage)
  local salt, pages, width = now() % 65535 + 1, {}, 0
  for i = 1, count do pages[i] = {} end
  for i = 1, #entries do
    local page = pages[pageOf(entries[i], count, salt) + 1]
    local length = #page + 1
    page[length] = entries[i]
    if length > width then width = length end
  end
  width = width + math.ceil(width * spare)
  for i, page in ipairs(pages) do pages[i] = table.concat(page) .. vacancy:rep(width - #page) end
  local header = pack(headerFormat, version, count, width, salt, halfLife(entries), ends)
  call('SET', bucket, header .. table.concat(pages), 'PX', ends - now())
end

-- Keeps a fingerprint for ttl ms. The last three arguments are from find.
local function remember(bucket, fingerprint, ttl, offset, stale, ends)
  local expiry = now() + ttl
  local entry = fingerprint .. pack('>I6', expiry)
  -- The bucket outlives its entries by a margin, so that its TTL is seldom written.
  local extend = not ends or ends < expiry + 100
  if extend then ends = expiry + 200 + math.floor(ttl / 32) end
  if not offset or stale <= now() and allowance > 0 then return rebuild(bucket, entry, ends) end
  call('SETRANGE', bucket, offset, entry)
  if extend then
    call('SETRANGE', bucket, headerSize - 6, pack('>I6', ends))
    call('PEXPIRE', bucket, ends - now())
  end
end

-- The entry stays until the next rebuild, as one that expired long ago.
local function erase(bucket, offset)
  call('SETRANGE', bucket, offset + fingerprintSize, pack('>I6', 1))
end
