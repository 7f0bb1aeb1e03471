# The benchmark of migration. docs/migration-speed.md gives its method.

MIGRATE_BENCH := $(BUILD)/bench/migrate
WORKLOADS := $(MIGRATE_BENCH)/workloads
WORKLOAD_SOURCES := $(addprefix bench/migrate/workloads/,workload.h kind.h key_value.c btree.c hash_join.c graph_search.c zeros.c)

UNIT_TARGETS += migrate-workloads
.PHONY: migrate-workloads

$(WORKLOADS)/workload.elf: $(WORKLOAD_SOURCES)
$(WORKLOADS)/server.app: bench/migrate/workloads/workload.h

# By the heap's size, such as 64M.enclave.
$(WORKLOADS)/%M.enclave: SIGN_FLAGS = --heap $*M
$(WORKLOADS)/%M.enclave: $(WORKLOADS)/workload.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

$(WORKLOADS)/checks: $(addprefix bench/migrate/workloads/,checks.c workload.c) $(WORKLOAD_SOURCES)
	@mkdir -p $(@D)
	$(CC) $(KIT_CFLAGS) -o $@ $(filter %.c,$^)

migrate-workloads: $(WORKLOADS)/checks
	$<

TINY_MIB ?= 4
SMALL_MIB ?= 64
LARGE_MIB ?= 1024
LINK_MBIT ?= 1000
PARTS ?= workloads counts times
MIGRATE_BENCH_TOOL := $(or $(CARGO_TARGET_DIR),target)/debug/nestedsgx-migrate-bench

.PHONY: bench-migrate bench-migrate-programs

$(MIGRATE_BENCH)/probe.so: bench/migrate/probe.c $(wildcard guest-driver/include/*.h)
	@mkdir -p $(@D)
	$(CC) $(KIT_CFLAGS) -Iguest-driver/include -shared -fPIC -o $@ $<

bench-migrate-programs: $(MIGRATE_BENCH)/probe.so $(WORKLOADS)/server.app \
		$(patsubst %,$(WORKLOADS)/%M.enclave,$(TINY_MIB) $(SMALL_MIB) $(LARGE_MIB))
	$(CARGO) build --locked -p nestedsgx-migrate-bench

bench-migrate: all
	@$(MAKE) bench-migrate-programs
	@for part in $(PARTS); do \
		TINY_MIB=$(TINY_MIB) SMALL_MIB=$(SMALL_MIB) LARGE_MIB=$(LARGE_MIB) LINK_MBIT=$(LINK_MBIT) \
			bench/migrate/bench.sh $(MIGRATE_BENCH) $(MIGRATE_BENCH_TOOL) $$part || exit; \
	done
	@$(MIGRATE_BENCH_TOOL) judge --output $(MIGRATE_BENCH)/results.json $(PARTS:%=$(MIGRATE_BENCH)/%.json)
