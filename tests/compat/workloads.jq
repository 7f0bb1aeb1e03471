# From the rounds that workloads.sh timed to the results of `nestedsgx bench`.

def median: sort | .[length / 2 | floor];
def rounded: . * 1000 | round / 1000;

{
  redis: {
    name: "redis", paper: 15.7,
    what: "Redis, as many SETs as GETs of 1 KiB from 20 clients"
  },
  tls: {
    name: "tls_server", paper: 9.75,
    what: "Mbed TLS's example server, with a handshake for each request"
  },
  reads: {
    name: "file_reads", paper: 34.7,
    what: "256 KiB reads of an unencrypted file in the guest's memory"
  }
} as $workloads
| {
  version: 1,
  results: [
    group_by([.workload, .size])[]
    | $workloads[.[0].workload] as $w
    | (if .[0].size == 10 then ".x10" else "" end) as $size
    | map(select(.place == "inside")) as $inside
    | map(select(.place == "outside")) as $outside
    | "\($w.what), on Occlum with HotCalls; median of \($inside | length) rounds of \(.[0].requests)" as $how
    | ($inside | map(2 * .exits / .requests) | median) as $switches
    | (($inside | map(.us) | median) / ($outside | map(.us) | median) * 100 - 100) as $overhead
    | {
      name: "\($w.name).switches\($size)", value: ($switches | rounded), unit: "switches a request",
      method: "count: \($how); two for each call and fault, by the monitor's counts",
      goal: "near 0, taken as at most 0.1", met: ($switches <= 0.1)
    }, {
      name: "\($w.name).switches_with_preemption\($size)",
      value: ($inside | map(.switches / .requests) | median | rounded), unit: "switches a request",
      method: "count: \($how)", goal: null, met: null
    }, {
      name: "\($w.name).overhead\($size)", value: ($overhead | round), unit: "%",
      method: "ratio in one VM: \($how); its time against the same binary's outside an enclave",
      goal: "below \($w.paper)", met: ($overhead < $w.paper), paper: "\($w.paper)%"
    }
  ]
}
