-- Reads the terms of a batch, and makes the meters that they name.

---@type Terms[]
local all_terms = {}
do
  local packed, position, kinds = ARGV[1], 1, {}
  while position <= #packed do
    local terms, after = read_terms(packed, position)
    local number = terms.kind_number
    kinds[number] = kinds[number] or modules[number]()
    terms.kind = kinds[number]
    all_terms[#all_terms + 1], position = terms, after
  end
end
