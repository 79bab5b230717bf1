-- An Envoy filter that refuses a call unless the authentication service has named its whole owner.
-- Envoy drops a descriptor that lacks an entry, so such a call would be neither limited nor billed.

local OWNER = { "x-org", "x-since", "x-team", "x-key-id" }

function envoy_on_request(handle)
  local given = handle:streamInfo():dynamicMetadata():get("envoy.filters.http.ext_authz") or {}
  for _, name in ipairs(OWNER) do
    if (given[name] or "") == "" then
      handle:respond({ [":status"] = "403" }, "The authentication service gave no " .. name .. ".\n")
      return
    end
  end
end
