-- Decides a batch of any calls, in order. This is the Lua version of algorithm/decision.rs. batch/general.rs describes
-- the arguments, and batch/answers.rs the reply.

--include general/types.lua
--include general/encoding.lua
--include shared/start.lua
--include shared/exact.lua
--include shared/divide.lua
--include shared/expiry.lua
--include shared/write.lua

local floor, max, min = math.floor, math.max, math.min

local may_be_full, budget_count, keys_before_records
may_be_full, budget_count, keys_before_records, position = unpack_from('<BHH', steps, position)

if may_be_full == 1 then
  --include general/full_redis.lua
end
if ARGV[3] ~= '' then
  --include general/classic_keys.lua
end

--- Makes a meter, by its number in algorithm/list.rs. Redis creates a script's functions again on each run,
--- so only the meters that the batch uses are made.
---@param id integer
---@return Meter?
local function make_meter(id)
  if id == 1 then
    --include meters/fixed_window.lua
  elseif id == 2 then
    --include meters/sliding_counter.lua
  elseif id == 3 then
    --include meters/bucket.lua
  elseif id == 4 then
    --include meters/sliding_log.lua
  elseif id == 5 then
    --include meters/concurrency.lua
  end
end

---@type Params[]
local all_params = {}
do
  local packed, at, meters = ARGV[2], 1, {}
  while at <= #packed do
    local params, after = read_params(packed, at)
    meters[params.kind_number] = meters[params.kind_number] or make_meter(params.kind_number)
    params.meter = meters[params.kind_number]
    all_params[#all_params + 1], at = params, after
  end
end

--include general/budgets.lua
--include general/call.lua

--- Makes a feature, by its number in features/redis.rs.
---@param feature_number integer
---@return Feature?
local function make_feature(feature_number)
  if feature_number == 1 then
    --include ../../../features/adaptive/redis.lua
  elseif feature_number == 2 then
    --include ../../../features/fair/bucket.lua
  elseif feature_number == 3 then
    --include ../../../features/blocks/redis.lua
  elseif feature_number == 4 then
    --include ../../../features/fair/permits.lua
  elseif feature_number == 5 then
    --include ../../../features/pauses/redis.lua
  end
end
local FAIR = 2

--include general/steps.lua

local decide_opening, decide_recorded, finish_records
if keys_before_records < #keys then
  --include general/records.lua
  --include general/openings.lua
end

while position <= #steps do
  local kind, first, second, count
  kind, first, second, count, position = unpack_from('<HHHH', steps, position)
  if kind == IDENTICAL then
    verdicts[#verdicts + 1] = decide_identical(first, all_params[second], count)
  elseif kind == PLAIN and admit_plain(count) then
    verdicts[#verdicts + 1], position = ADMITTED, position + count * CHECK_SIZE
  elseif kind == FAIR_BUCKET then
    assert(feature(FAIR).decide_bucket_calls)(first, all_params[second], count)
  elseif kind == OPENING then
    decide_opening(first, second, count)
  elseif kind == RECORDED then
    verdicts[#verdicts + 1] = decide_recorded(first, second + 65536 * count)
  else
    verdicts[#verdicts + 1] = decide_any(first, second, count)
  end
end

if finish_records then
  finish_records()
end
for _, made in pairs(features) do
  if made.finish then
    made.finish()
  end
end
write_budgets()

return pack('<d', now) .. table.concat(found, '', 1, budget_count) .. table.concat(verdicts)
