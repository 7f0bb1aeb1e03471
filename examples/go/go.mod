module nestedsgx/examples/verify

go 1.19
