-- Sends the requests of a workload (workloads.py) and prints what load.py reads. One thread only.

local templates, calls, second = {}, 0, 0
local order, first, count, mark

-- The same as `digits` in seed.py.
local function digits(number)
  return string.format("%08d", number * 61803399 % 100000000)
end

local function split(text, separator)
  local parts, from = {}, 1
  while true do
    local start, stop = text:find(separator, from, true)
    parts[#parts + 1] = text:sub(from, (start or 0) - 1)
    if not start then return parts end
    from = stop + 1
  end
end

function init(args)
  order, first, count, mark = args[2], tonumber(args[3]), tonumber(args[4]), args[5]
  for index, text in ipairs(split(assert(io.open(args[1], "rb")):read("*a"), "\0")) do
    templates[index] = split(text, mark)
  end
end

local choose = {
  random = function() return math.random(#templates), first + math.random(count) - 1 end,
  rising = function() return 1, first + calls end,
  spread = function() return math.random(#templates), first + calls end,
  -- The first request is a drop, because wrk asks for one that it never sends.
  churn = function()
    local turn = calls % 2
    return 1 + turn, first + (calls - turn) / 2 + turn * count
  end,
}

function request()
  if order == "churn" and os.time() > second then
    second = os.time()
    print("sent", calls)
  end
  local template, number = choose[order]()
  calls = calls + 1
  return table.concat(templates[template], digits(number))
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print("done", summary.requests, failed, summary.duration, latency:percentile(50), latency:percentile(99))
end
