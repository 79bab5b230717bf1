-- Reads the parameters of a batch, and makes the meters that they name.

---@type Params[]
local all_params = {}
do
  local packed, position, kinds = ARGV[1], 1, {}
  while position <= #packed do
    local params, after = read_params(packed, position)
    local number = params.kind_number
    kinds[number] = kinds[number] or modules[number]()
    params.kind = kinds[number]
    all_params[#all_params + 1], position = params, after
  end
end
