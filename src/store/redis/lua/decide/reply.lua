-- The caller works out every figure of every answer from this.

return pack('<d', now) .. table.concat(found) .. table.concat(verdicts)
