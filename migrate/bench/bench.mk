# The benchmark of migration. docs/migration-speed.md gives its method.

MIGRATE_BENCH := $(BUILD)/migrate/bench
WORKLOADS := $(MIGRATE_BENCH)/workloads
WORKLOAD_SOURCES := $(addprefix migrate/bench/workloads/,workload.h kind.h key_value.c btree.c hash_join.c graph_search.c)

UNIT_TARGETS += migrate-workloads
.PHONY: migrate-workloads

$(WORKLOADS)/workload.elf: $(WORKLOAD_SOURCES)
$(WORKLOADS)/server.app: migrate/bench/workloads/workload.h

# By the heap's size, such as 64M.enclave.
$(WORKLOADS)/%M.enclave: SIGN_FLAGS = --heap $*M
$(WORKLOADS)/%M.enclave: $(WORKLOADS)/workload.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

$(WORKLOADS)/checks: $(addprefix migrate/bench/workloads/,checks.c workload.c) $(WORKLOAD_SOURCES)
	@mkdir -p $(@D)
	$(CC) $(KIT_CFLAGS) -o $@ $(filter %.c,$^)

migrate-workloads: $(WORKLOADS)/checks
	$<
