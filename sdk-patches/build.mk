# Add-ons for SGX runtimes. What is built with Intel's SDK is in tests/compat/compat.mk.

ADDONS := $(BUILD)/sdk-patches/tests
KIT_SDK := sdk-patches/tests/kit-sdk
HOT_TESTS := sdk-patches/tests/hotcalls

.PHONY: test-hotcalls bench-hotcalls

$(ADDONS)/hotcalls/Calls_t_hot.c $(ADDONS)/hotcalls/Calls_u_hot.c &: $(HOT_TESTS)/calls.list \
		$(wildcard $(KIT_SDK)/*) $(BIN)/nestedsgx
	install -D -m 644 -t $(@D) $(KIT_SDK)/Calls_t.c $(KIT_SDK)/Calls_u.c
	$(BIN)/nestedsgx hotcalls --calls $< $(@D)/Calls_t.c $(@D)/Calls_u.c

HOT_PROGRAMS := $(addprefix $(ADDONS)/hotcalls/,hotcalls.app hostile.app bench.app)
HOT_ENCLAVE := $(ADDONS)/hotcalls/enclave.enclave

$(HOT_PROGRAMS) $(HOT_ENCLAVE): KIT_CFLAGS += -I$(KIT_SDK) -Isdk-patches/hotcalls/runtime
$(HOT_ENCLAVE): SIGN_FLAGS := --threads 12
$(HOT_ENCLAVE:.enclave=.elf): $(ADDONS)/hotcalls/Calls_t_hot.c $(KIT_SDK)/trusted.c
$(HOT_PROGRAMS): $(ADDONS)/hotcalls/Calls_u_hot.c $(KIT_SDK)/untrusted.c $(wildcard $(HOT_TESTS)/*.h)
$(HOT_PROGRAMS): LDLIBS := -Wl,--wrap=sgx_destroy_enclave

test-hotcalls bench-hotcalls: export HOTCALLS_ENCLAVE := $(HOT_ENCLAVE)

test-hotcalls: $(BUILD)/tests/run-cases $(HOT_ENCLAVE) $(HOT_PROGRAMS)
	$(RUN_CASES) $(filter-out %/bench.app,$(HOT_PROGRAMS)) -- --cpus 2

bench-hotcalls: all $(HOT_ENCLAVE) $(HOT_PROGRAMS)
	$(NESTEDSGX) run --cpus 2 --timeout 300 -- $(ADDONS)/hotcalls/bench.app
	$(NESTEDSGX) run --cpus 1 --timeout 300 -- $(ADDONS)/hotcalls/bench.app

include tests/compat/compat.mk
