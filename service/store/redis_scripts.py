"""The atomic steps on Redis. Each touches keys of one slot, so all of them run on Cluster.

A stream is one hash. A window called N is its fields m:N (marks), d:N (data), n:N (total) and
t:N (time of last use).
"""

from service.store.base import MARK_SIZE
from service.store.engine import MOST_CLOSED
from service.store.redis_link import Script

REINDEX_SECONDS = 30  # how far the list of streams may lag behind a stream's last request

# A full Redis stops a script only at its first write, and only if that can take more memory.
_EVEN_IF_FULL = "redis.call('PERSIST', KEYS[1])"

# ARGV starts with: the time, the idle limit in seconds, and who the stream is.
_STREAM = f"""
local key, now, idle = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2])
local state = redis.call('HMGET', key, 'epoch', 'escalation', 'closed', 'indexed', 'ticket')
local epoch = state[1] or '0'

local function find(marks, mark)
    for at = 1, #marks, {MARK_SIZE} do
        if marks:sub(at, at + {MARK_SIZE - 1}) == mark then return at end
    end
end

local function supersedes(window, other)
    local version, purpose = window:match('^(.-)@(%x+)')
    local other_version, other_purpose = other:match('^(.-)@(%x+)')
    return purpose and purpose == other_purpose and version ~= other_version
end

-- Those last used by the time `before`, and those that the window `new` supersedes.
local function drop_windows(before, new)
    for _, field in ipairs(redis.call('HKEYS', key)) do
        local name = field:match('^t:(.*)')
        local old = name and tonumber(redis.call('HGET', key, field)) <= before
        if old or (name and new and supersedes(new, name)) then
            redis.call('HDEL', key, field, 'm:' .. name, 'd:' .. name, 'n:' .. name)
        end
    end
end

-- Returns 1 if the caller should now bring the index up to date.
local function write(...)
    redis.call('HSET', key, 'seen', ARGV[1], ...)
    if not state[1] then redis.call('HSET', key, 'epoch', 0, 'first', ARGV[1], 'who', ARGV[3]) end
    if not state[2] then redis.call('PEXPIRE', key, math.ceil(idle * 1000)) end
    if state[4] and now - state[4] < math.min({REINDEX_SECONDS}, idle / 100) then return 0 end
    redis.call('HSET', key, 'indexed', ARGV[1])
    return 1
end
"""

APPEND = Script(f"""{_STREAM}
local name, mark, entry, follows, keep = ARGV[5], ARGV[6], ARGV[7], ARGV[8], tonumber(ARGV[9])
local m, d, n, t = 'm:' .. name, 'd:' .. name, 'n:' .. name, 't:' .. name
local window = redis.call('HMGET', key, m, d, n, t)
local marks, data, total, added, due = '', '', 0, 0, 0
if window[4] and now - window[4] < idle then
    marks, data, total = window[1], window[2], tonumber(window[3])
else
    drop_windows(now - idle, name)
end
local old = epoch == ARGV[4] and ARGV[11] == '1' and find(marks, mark)
if old then
    local before = (old - 1) / {MARK_SIZE} * #entry
    marks = marks:sub(1, old - 1) .. marks:sub(old + {MARK_SIZE})
    data = data:sub(1, before) .. data:sub(before + #entry + 1)
end
if epoch == ARGV[4] and not find(marks, mark) then
    local at = find(marks, follows)
    if at then
        marks = marks:sub(1, at - 1) .. mark .. marks:sub(at + {MARK_SIZE})
    else
        marks = (marks .. mark):sub(-keep * {MARK_SIZE})
        data = (data .. entry):sub(-keep * #entry)
        total, added = total + 1, 1
    end
    due = write(m, marks, d, data, n, total, t, ARGV[1])
    redis.call('HINCRBY', key, 'prompts', added * ARGV[10])
end
return {{data, added, total, due, tonumber(epoch), state[2], state[3]}}
""")

ESCALATE = Script(f"""{_STREAM}
local given = tonumber(ARGV[4]) or tonumber(epoch)
local function action(escalation) return cjson.decode(escalation)[2].action end
local stands = state[2] and not (action(ARGV[5]) == 'block' and action(state[2]) == 'strict')
if stands or given < tonumber(epoch) then return {{state[2], state[5], 0, false}} end
{_EVEN_IF_FULL}
local due = 0
if state[1] and ARGV[4] == '' then  -- an operator's doing, and no request of the stream's
    redis.call('HSET', key, 'escalation', ARGV[5], 'ticket', ARGV[6])
else
    due = write('escalation', ARGV[5], 'ticket', ARGV[6])
end
redis.call('HSET', key, 'epoch', given)  -- later than the stored one, if Redis has lost data
redis.call('PERSIST', key)
return {{ARGV[5], ARGV[6], due, state[5]}}
""")

# KEYS are indexes. ARGV has a ticket, and its score in each or nothing.
ANNOUNCE = Script(f"""{_EVEN_IF_FULL}
for at, key in ipairs(KEYS) do
    if ARGV[at + 1] ~= '' then redis.call('ZADD', key, ARGV[at + 1], ARGV[1]) end
end
""")

CLOSE = Script(f"""{_STREAM}
local closed = state[3] or ''
if epoch ~= ARGV[4] or find(closed, ARGV[5]) then return 0 end
return write('closed', (closed .. ARGV[5]):sub(-{MOST_CLOSED * MARK_SIZE}))
""")

RELEASE = Script(f"""{_STREAM}
local stale = ARGV[4] ~= '' and (ARGV[4] ~= epoch or ARGV[5] ~= (state[2] or ''))
if not state[1] or stale then return {{0, false}} end
drop_windows(math.huge)
redis.call('HDEL', key, 'escalation', 'ticket', 'closed', 'indexed')
redis.call('HSET', key, 'epoch', epoch + 1)
redis.call('PEXPIRE', key, math.ceil(idle * 1000))
return {{1, state[5]}}
""")

# Returns who the stream is, if the index should now be brought up to date.
TOUCH = Script(f"""{_STREAM}
if not state[1] or now <= tonumber(redis.call('HGET', key, 'seen')) then return false end
return write() == 1 and redis.call('HGET', key, 'who')
""")

CLEAR_WINDOWS = Script(f"{_STREAM} drop_windows(math.huge)")

# Deletes before it writes, since a full Redis lets such a script finish.
ERASE_USER = Script("""
local who = cjson.decode(redis.call('HGET', KEYS[1], 'who') or '[]')
if type(who[3]) ~= 'string' then return 0 end
redis.call('HDEL', KEYS[1], 'who')
return redis.call('HSET', KEYS[1], 'who', cjson.encode({who[1], who[2], cjson.null}))
""")

DROP_UNLESS_ESCALATED = """
if redis.call('HEXISTS', KEYS[1], 'escalation') == 0 then return redis.call('DEL', KEYS[1]) end
redis.call('HDEL', KEYS[1], 'indexed')
"""

# KEYS: "credential id" by the time last seen, and the number of streams for each credential.
INDEX = Script(f"""{_EVEN_IF_FULL}
if redis.call('ZADD', KEYS[1], ARGV[1], ARGV[2] .. ' ' .. ARGV[3]) == 1 then
    redis.call('HINCRBY', KEYS[2], ARGV[2], 1)
end
""")

# As a script, so that the answer has one form whichever client reads it.
SCAN = Script("return redis.call(ARGV[1], KEYS[1], ARGV[2], 'MATCH', ARGV[3], 'COUNT', ARGV[4])")

# The lowest members of a sorted set: those under the score ARGV[1], or outside the top ARGV[2].
_SURPLUS = """
local excess = redis.call('ZCARD', KEYS[1]) - ARGV[2]
local old = redis.call('ZCOUNT', KEYS[1], '-inf', '(' .. ARGV[1])
local count = math.min(math.max(excess, old), tonumber(ARGV[3]))
local members = count > 0 and redis.call('ZRANGE', KEYS[1], 0, count - 1) or {}
"""

UNINDEX = Script(f"""{_SURPLUS}
for _, member in ipairs(members) do
    local credential = member:match('^%S*')
    redis.call('ZREM', KEYS[1], member)
    if redis.call('HINCRBY', KEYS[2], credential, -1) <= 0 then
        redis.call('HDEL', KEYS[2], credential)
    end
end
return {{members, old}}
""")

# A collection's KEYS: its keys by score, its keys by name, and its values.
SURPLUS = Script(f"{_SURPLUS} return members")

# ARGV[1] is 1 if the collection is essential.
_PUT = f"""
if ARGV[1] == '1' then {_EVEN_IF_FULL} end
for at = first, #ARGV, 3 do
    redis.call('ZADD', KEYS[1], ARGV[at + 1], ARGV[at])
    redis.call('ZADD', KEYS[2], 0, ARGV[at])
    redis.call('HSET', KEYS[3], ARGV[at], ARGV[at + 2])
end
return 1
"""

PUT = Script(f"local first = 2 {_PUT}")

SWAP = Script(f"""
if (redis.call('HGET', KEYS[3], ARGV[3]) or '') ~= ARGV[2] then return 0 end
local first = 3 {_PUT}
""")

DELETE = Script("""
for _, key in ipairs(ARGV) do
    redis.call('ZREM', KEYS[1], key)
    redis.call('ZREM', KEYS[2], key)
    redis.call('HDEL', KEYS[3], key)
end
""")

SIZE = Script("""
local size = 0
for _, key in ipairs(KEYS) do
    size = size + (redis.call('MEMORY', 'USAGE', key, 'SAMPLES', 500) or 0)
end
return size
""")

PAGE = Script("""
local values = redis.call('ZREVRANGE', KEYS[1], ARGV[1], ARGV[2])
for at, key in ipairs(values) do values[at] = redis.call('HGET', KEYS[3], key) end
return values
""")
