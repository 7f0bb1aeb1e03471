# What `nestedsgx bench` runs in a guest, and the programs of `make bench`.
# This file is read before examples/build.mk, so only its recipes can use the kit's variables.

BENCH := $(BUILD)/bench
BENCH_HOT := $(BUILD)/sdk-patches/tests/hotcalls
BENCH_SQLITE := $(BUILD)/tests/sqlite/sqlite3.o
WORKLOADS_DIR := $(BENCH)/migrate/workloads
BENCH_PROGRAMS += $(addprefix $(LIB)/bench/,measure small.enclave heap.enclave compute.enclave hotcalls.enclave)
TEST_PROGRAMS += $(WORKLOADS_DIR)/checks
SLOW_TEST_PROGRAMS += $(WORKLOADS_DIR)/server.app $(WORKLOADS_DIR)/workload.elf
bench-programs: example-hsm $(WORKLOADS_DIR)/server.app $(WORKLOADS_DIR)/workload.elf \
	$(addprefix $(BENCH)/,migrate/probe.so split/reencrypt hotcalls/calls.app) \
	$(addprefix $(BUILD)/,examples/split/reader.app examples/split/book.elf keyd/unsteady_token.so) \
	$(addprefix $(BUILD)/tests/,sgx/scale.app enclaves/heap-100M.enclave enclaves/heap-1G.enclave)
	@mkdir -p $(BENCH)/migrate

$(BENCH)/%: private KIT_CFLAGS += -Ibench/enclave -Iguest-driver/include -Isdk-patches/tests/kit-sdk -Isdk-patches/tests/hotcalls
$(BENCH)/guest/main.app: $(wildcard bench/guest/*.[ch]) bench/enclave/interface.h guest-driver/include/nestedsgx.h
$(BENCH)/guest/main.app $(BENCH)/hotcalls/calls.app: $(BENCH)/Calls_u_hot.c sdk-patches/tests/kit-sdk/untrusted.c \
	sdk-patches/tests/hotcalls/app.h
$(BENCH)/guest/main.app $(BENCH)/hotcalls/calls.app: private LDLIBS := -Wl,--wrap=sgx_destroy_enclave
$(BENCH)/split/reencrypt: LDLIBS := -lssl -lcrypto
$(BENCH)/enclave/leaves.elf: bench/enclave/interface.h
$(BENCH)/enclave/compute.elf: $(filter-out %/leaves.c,$(wildcard bench/enclave/*)) tests/sqlite/string.c \
	examples/provision/hardening.c $(BENCH_SQLITE)
$(BENCH)/enclave/compute.elf: ENCLAVE_LIBS = -I$(SQLITE_SOURCE) $(BENCH_SQLITE) -l:libbearssl.a
$(BENCH)/small.enclave: SIGN_FLAGS := --threads 2 --stack 16K --range 8M
$(BENCH)/heap.enclave: SIGN_FLAGS := --stack 16K --heap 4352K
$(BENCH)/compute.enclave: SIGN_FLAGS := --stack 256K --heap 20M
$(WORKLOADS_DIR)/workload.elf $(WORKLOADS_DIR)/checks: \
	$(filter-out %/server.c %/checks.c,$(wildcard bench/migrate/workloads/*))
$(WORKLOADS_DIR)/server.app: bench/migrate/workloads/workload.h

$(BENCH)/small.elf $(BENCH)/heap.elf: $(BENCH)/enclave/leaves.elf
$(BENCH)/compute.elf: $(BENCH)/enclave/compute.elf
$(LIB)/bench/hotcalls.enclave: $(BENCH_HOT)/enclave.enclave
$(patsubst %,$(LIB)/bench/%.enclave,small heap compute): $(LIB)/bench/%: $(BENCH)/%
$(patsubst %,$(BENCH)/%.elf,small heap compute) $(filter $(LIB)/bench/%.enclave,$(BENCH_PROGRAMS)):
	install -D -m 644 $^ $@

# Each new `nestedsgx` writes the bridge again, but seldom changes it.
$(BENCH)/Calls_u_hot.c: $(BENCH_HOT)/Calls_u_hot.c
	install -C -D -m 644 $< $@

$(LIB)/bench/measure: $(BENCH)/guest/main.app
	install -D -s $< $@

$(BENCH)/migrate/probe.so: bench/migrate/probe.c $(wildcard guest-driver/include/*.h)
	$(COMPILE) -shared -fPIC $<
