# What `nestedsgx bench` runs in a guest, and `make bench`. See docs/performance.md.
# This file is read before examples/build.mk, so only its recipes can use the kit's variables.

APT_PACKAGES += libbearssl-dev

BENCH := $(BUILD)/bench
BENCH_IMAGES := small heap compute hotcalls
BUILD_TARGETS += $(LIB)/bench/measure $(BENCH_IMAGES:%=$(LIB)/bench/%.enclave)

BENCH_HOT := $(BUILD)/sdk-patches/tests/hotcalls
BENCH_SQLITE := $(BUILD)/tests/sqlite

$(LIB)/bench/measure: $(BENCH)/guest/main.app
	install -D -s $< $@

$(BENCH)/guest/main.app: $(wildcard bench/guest/*.[ch]) bench/enclave/interface.h $(BENCH)/Calls_u_hot.c \
	sdk-patches/tests/kit-sdk/untrusted.c sdk-patches/tests/hotcalls/app.h guest-driver/include/nestedsgx.h
$(BENCH)/guest/main.app: private KIT_CFLAGS += -Ibench/enclave -Iguest-driver/include \
	$(addprefix -Isdk-patches/tests/,kit-sdk hotcalls)
$(BENCH)/guest/main.app: private LDLIBS := -Wl,--wrap=sgx_destroy_enclave

# Each new `nestedsgx` writes the bridge again, but seldom changes it.
$(BENCH)/Calls_u_hot.c: $(BENCH_HOT)/Calls_u_hot.c
	install -C -D -m 644 $< $@

$(BENCH)/enclave/leaves.elf: bench/enclave/interface.h
$(BENCH)/small.elf $(BENCH)/heap.elf: $(BENCH)/enclave/leaves.elf
	cp $< $@

$(BENCH)/compute.elf: $(filter-out %/leaves.c,$(wildcard bench/enclave/*)) $(wildcard examples/kit/[er]* \
		examples/kit/*.h) tests/sqlite/string.c examples/provision/hardening.c $(BENCH_SQLITE)/sqlite3.o
	@mkdir -p $(@D)
	$(LINK_ENCLAVE) -I$(SQLITE_SOURCE) $(BENCH_SQLITE)/sqlite3.o -l:libbearssl.a

$(BENCH)/small.enclave: SIGN_FLAGS := --threads 2 --stack 16K --range 8M
$(BENCH)/heap.enclave: SIGN_FLAGS := --stack 16K --heap 4352K
$(BENCH)/compute.enclave: SIGN_FLAGS := --stack 256K --heap 20M

$(patsubst %,$(LIB)/bench/%.enclave,small heap compute): $(LIB)/bench/%: $(BENCH)/%
	install -D -m 644 $< $@

$(LIB)/bench/hotcalls.enclave: $(BENCH_HOT)/enclave.enclave
	install -D -m 644 $< $@

# A real report with its certificates: report.bin, ark.pem, ask.pem and vcek.der.
SNP_REPORT ?= ../shared/snp-reports/milan-v2-virtee
BENCH_VERIFY := $(if $(wildcard $(SNP_REPORT)),$(BENCH)/verify-openssl.json $(BENCH)/verify-rustcrypto.json)
BENCH_PARTS = $(BENCH)/platform.json $(BENCH)/monitor.json $(BENCH_VERIFY) \
	$(if $(OCCLUM_HOT_INSTANCE),$(COMPAT)/workloads.json)

TEST_APT_PACKAGES += pyflakes3
LINT_TARGETS += lint-chart
.PHONY: bench bench-verify bench-chart lint-chart

# One part after another, so that none is timed beside a build.
bench: all
	$(NESTEDSGX) bench --json >$(BENCH)/platform.json
	@$(MAKE) -j1 bench-monitor bench-verify compat-workloads
	$(NESTEDSGX) bench --json --merge $(BENCH_PARTS) >$(BENCH)/results.json
	@$(NESTEDSGX) bench --merge $(BENCH)/results.json

bench-verify: $(BENCH_VERIFY)
	$(if $^,,@echo "SKIP: verifying evidence: SNP_REPORT names no folder")

$(BENCH)/verify-%.json: FORCE
	@mkdir -p $(@D)
	$(CARGO) run --locked --quiet --release -p nestedsgx-bench-verify --features $* -- '$(SNP_REPORT)' >$@

# From the last `make bench`.
bench-chart:
	@vm/setup.sh packages python3-matplotlib
	/usr/bin/python3 bench/chart.py $(BENCH)/results.json docs/performance.svg

lint-chart:
	pyflakes3 bench/chart.py
