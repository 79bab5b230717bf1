--- Writes a budget whose state is one string. `ends` is the new state's expiry time, and `ended` is the old one's.
--- Setting an expiry costs more than the write, so the old expiry is kept if it is late enough.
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
