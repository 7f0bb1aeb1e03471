# make compat: third-party SGX software on the simulator. docs/compatibility.md lists the variables
# that say where it is, ready-built. What is absent is skipped.

COMPAT := $(BUILD)/compat

.PHONY: compat compat-programs compat-avx compat-dnnl compat-sdk-addons compat-bench compat-workloads

compat: test-setup all
	@$(TALLY) compat-programs compat-avx compat-dnnl compat-sdk-addons

compat-programs: $(BUILD)/tests/run-cases
	FIRMWARE_MEASUREMENT=$(FIRMWARE_MEASUREMENT) \
		$< $(addprefix tests/compat/,gramine.sh occlum.sh rust.sh sdk.sh) -- \
		--cpus 2 --memory 1500M --epc 320M $(RUN_FLAGS)

# XSAVEC is slow on the simulator, so glibc is kept from using it.
compat-avx compat-dnnl: export GLIBC_TUNABLES = glibc.cpu.hwcaps=-XSAVEC

compat-avx: $(BUILD)/tests/run-cases
	$< tests/compat/sdk-avx.sh -- --sim xsavec=on

# Its arithmetic takes hours in TCG. AVX2 and a second OpenMP thread shorten that.
compat-dnnl: $(BUILD)/tests/run-cases
	mkdir -p $(COMPAT)
	DNNL_LOG='$(abspath $(COMPAT))/dnnl.log' $< tests/compat/sdk-dnnl.sh -- \
		--memory 6G --epc 2560M --cpus 2 --parallel --sim xsavec=on

# A vCPU each for the server, its responder and the client.
compat-workloads: all
ifdef OCCLUM_HOT_INSTANCE
	mkdir -p $(COMPAT)
	$(NESTEDSGX) run --new-chip --cpus 3 --memory 1500M --epc 320M --timeout 3600 $(RUN_FLAGS) -- \
		tests/compat/workloads.sh >$(COMPAT)/workloads.json
	@cat $(COMPAT)/workloads.json
else
	@echo "SKIP: the workloads on Occlum: OCCLUM_HOT_INSTANCE is not set"
endif

# Gramine is an installed tool here: it signs a program of ours.
ifdef GRAMINE
compat-programs: $(COMPAT)/gramine/static.sig $(COMPAT)/gramine/edmm.sig

$(COMPAT)/gramine/probe: tests/compat/probe.c
	mkdir -p $(@D)
	musl-gcc -O2 -Wall -Wextra -Werror -pthread -o $@ $<

$(COMPAT)/gramine/%.sig: tests/compat/probe.manifest.template $(COMPAT)/gramine/probe $(KIT_KEY)
	cd $(@D) && $(GRAMINE)/bin/gramine-manifest -Dedmm=$(if $(filter edmm,$*),true,false) \
		$(abspath $<) $*.manifest
	cd $(@D) && $(GRAMINE)/bin/gramine-sgx-sign --key $(abspath $(KIT_KEY)) --manifest $*.manifest \
		--output $*.manifest.sgx >/dev/null
endif

# Our own tests of the add-ons, built with Intel's SDK.
ifdef SGX_SDK
SDK_CFLAGS := -O2 -D_GNU_SOURCE -Wall -Wextra -Werror -I$(SGX_SDK)/include -I$(COMPAT) -Isdk-patches/pkey
SDK_ENCLAVE = $(CC) $(SDK_CFLAGS) -nostdinc -I$(SGX_SDK)/include/tlibc -fpie -fvisibility=hidden \
	-o $@.unsigned $(filter %.c,$^) -nostdlib -L$(SGX_SDK)/lib64 \
	-Wl,--whole-archive -lsgx_trts -Wl,--no-whole-archive \
	-Wl,--start-group -lsgx_tstdc -lsgx_tcxx -lsgx_tcrypto -lsgx_tservice -Wl,--end-group \
	-Wl,-Bstatic,-Bsymbolic,--no-undefined,-pie,-eenclave_entry,--export-dynamic \
	-Wl,--defsym,__ImageBase=0,--gc-sections,-z,noexecstack && \
	$(SGX_SDK)/bin/x64/sgx_sign sign -key $(KIT_KEY) -enclave $@.unsigned -out $@ \
	-config tests/compat/Enclave.config.xml >/dev/null
SDK_APP = $(CC) $(SDK_CFLAGS) -pthread -o $@ $(filter %.c,$^) -L$(SGX_SDK)/lib64 -lsgx_urts

$(addprefix $(COMPAT)/Calls_,t.c u.c t_hot.c u_hot.c) &: $(HOT_TESTS)/calls.list $(HOT_TESTS)/Calls.edl \
		$(BIN)/nestedsgx
	mkdir -p $(@D)
	$(SGX_SDK)/bin/x64/sgx_edger8r --trusted-dir $(@D) --untrusted-dir $(@D) $(HOT_TESTS)/Calls.edl
	$(BIN)/nestedsgx hotcalls --calls $< $(@D)/Calls_t.c $(@D)/Calls_u.c

$(COMPAT)/hotcalls.signed.so: $(HOT_TESTS)/enclave.c $(COMPAT)/Calls_t_hot.c $(KIT_KEY)
	$(SDK_ENCLAVE)

SDK_HOT_PROGRAMS := $(addprefix $(COMPAT)/sdk-,hotcalls hostile bench)
$(SDK_HOT_PROGRAMS): $(COMPAT)/sdk-%: $(HOT_TESTS)/%.c $(COMPAT)/Calls_u_hot.c $(wildcard $(HOT_TESTS)/*.h)
	$(SDK_APP) -Isdk-patches/hotcalls/runtime -Wl,--wrap=sgx_destroy_enclave

# The benchmark, linked without HotCalls.
$(COMPAT)/plain.signed.so: $(HOT_TESTS)/enclave.c $(KIT_KEY) $(COMPAT)/Calls_t.c
	$(SDK_ENCLAVE)

$(COMPAT)/sdk-bench-plain: $(HOT_TESTS)/bench.c $(HOT_TESTS)/app.h $(COMPAT)/Calls_u.c
	$(SDK_APP)

$(COMPAT)/Keys_t.c $(COMPAT)/Keys_u.c &: sdk-patches/tests/pkey/Keys.edl
	mkdir -p $(@D)
	$(SGX_SDK)/bin/x64/sgx_edger8r --search-path $(SGX_SDK)/include --trusted-dir $(@D) \
		--untrusted-dir $(@D) $<

$(COMPAT)/pkey.signed.so: sdk-patches/tests/pkey/enclave.c $(COMPAT)/Keys_t.c $(KIT_KEY)
	$(SDK_ENCLAVE)

$(COMPAT)/sdk-pkey: sdk-patches/tests/pkey/pkey.c $(COMPAT)/Keys_u.c tests/cases/case.c
	$(SDK_APP) -Itests/cases

compat-sdk-addons compat-bench: export HOTCALLS_ENCLAVE := $(COMPAT)/hotcalls.signed.so
compat-sdk-addons compat-bench: export LD_LIBRARY_PATH := $(SGX_PSW)

compat-sdk-addons: $(BUILD)/tests/run-cases $(COMPAT)/hotcalls.signed.so $(SDK_HOT_PROGRAMS) \
		$(COMPAT)/pkey.signed.so $(COMPAT)/sdk-pkey
	$< $(addprefix $(COMPAT)/sdk-,hotcalls hostile pkey) -- --cpus 2

compat-bench: all $(addprefix $(COMPAT)/,hotcalls.signed.so sdk-bench plain.signed.so sdk-bench-plain)
	$(NESTEDSGX) run --new-chip --cpus 2 --timeout 300 -- $(COMPAT)/sdk-bench
	$(NESTEDSGX) run --new-chip --cpus 1 --timeout 600 -- sh -ec 'for turn in 1 2 3 4 5; do \
		echo With HotCalls; $(COMPAT)/sdk-bench; \
		echo Without; HOTCALLS_ENCLAVE=$(COMPAT)/plain.signed.so $(COMPAT)/sdk-bench-plain; done'
else
compat-sdk-addons compat-bench:
	@echo "SKIP: the add-ons on Intel's SDK: SGX_SDK is not set"
endif
