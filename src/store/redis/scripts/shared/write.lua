--- Writes a budget whose state is one string. `ends` is when the new state may be forgotten, and `ended`
--- is the same for the old one. Setting an expiry costs more than the write, so one that is late enough stays.
---@param key string
---@param stored string
---@param ends number
---@param ended number
local function write(key, stored, ends, ended)
  if ends <= ended then
    call('SETRANGE', key, '0', stored)
  else
    call('SET', key, stored, 'EXAT', expiry(ends))
  end
end
