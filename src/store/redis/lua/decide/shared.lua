-- The short way through calls of one enforced check each on a fair bucket, which pools.lua could decide too.

---@type table<string, any>
local debtor = { period = 1, rate = 1, capacity = 0, slack = 0 }

--- Decides `count` calls on the same parameters, whose tenants and weights come next in the steps.
---@param budget integer
---@param params Params
---@param count integer
local function decide_shared(budget, params, count)
  local kind, capacity, need, cost = params.kind --[[@as Kind]], terms.capacity, terms.need, parameters.cost
  local time, tolerance, ceiling = tariff_of(params)
  local used, room = open(budget, params, true)
  local taken, last = 0, #verdicts
  debtor.kind = kind
  for i = 1, count do
    local tenant, weight
    tenant, weight, position = unpack_from('<HH', steps, position)
    admit_key(tenant)
    local owed, verdict = open(tenant, debtor, false), DENIED
    if not used or not owed then
      verdict = UNREADABLE
    elseif need <= room - taken then
      local price = price_at(capacity, used + taken)
      if price == 0 or owed < tolerance then
        local more = time * price / PAR / weight + 0.5
        more = more - more % 1
        more = owed + more < ceiling and more or ceiling - owed
        if more > 0 then
          kind.charge(more, debtor)
          keep(tenant, kind)
        end
        verdict, taken = ADMITTED, taken + cost
      end
    end
    verdicts[last + i] = verdict
  end
  local _, _, changed = open(budget, params, true)
  if used and (charge(params, used, taken) or changed) then
    keep(budget, kind)
  end
end
