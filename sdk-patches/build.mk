# Add-ons for SGX runtimes. What is built with Intel's SDK is in tests/compat/compat.mk.

DCAP_LIBRARIES := $(LIB)/dcap/libsgx_dcap_ql.so.1 $(LIB)/dcap/libsgx_dcap_quoteverify.so.1
BUILD_TARGETS += $(LIB)/nestedsgx-aesm $(DCAP_LIBRARIES) $(LIB)/include/enclave_pkey.h \
	$(LIB)/occlum-hotcalls.list $(LIB)/intel-vendor.so

RELEASE_PACKAGES += nestedsgx-aesm nestedsgx-dcap-ql nestedsgx-dcap-quoteverify

$(LIB)/nestedsgx-aesm $(DCAP_LIBRARIES) &: release-packages
	install -C -D $(RELEASE)/nestedsgx-aesm $(LIB)/nestedsgx-aesm
	for name in libsgx_dcap_ql.so libsgx_dcap_quoteverify.so; do \
		install -C -D $(RELEASE)/$$name $(LIB)/dcap/$$name.1 && ln -sf $$name.1 $(LIB)/dcap/$$name || exit; \
	done

$(LIB)/include/enclave_pkey.h: sdk-patches/pkey/enclave_pkey.h
	install -D -m 644 $< $@

$(LIB)/occlum-hotcalls.list: occlum-patches/hotcalls.list
	install -D -m 644 $< $@

$(LIB)/intel-vendor.so: sdk-patches/vendor/intel_vendor.c
	mkdir -p $(@D)
	$(CC) -O2 -Wall -Wextra -Werror -shared -fPIC -o $@ $<

FIRMWARE_MEASUREMENT = $$($(NESTEDSGX) measure | grep -Eom1 '[0-9a-f]{96}')
ADDONS := $(BUILD)/sdk-patches/tests
KIT_SDK := sdk-patches/tests/kit-sdk
HOT_TESTS := sdk-patches/tests/hotcalls

VM_TARGETS += test-addons
.PHONY: test-addons

$(ADDONS)/hotcalls/Calls_t_hot.c $(ADDONS)/hotcalls/Calls_u_hot.c &: $(HOT_TESTS)/calls.list \
		$(wildcard $(KIT_SDK)/*) $(BIN)/nestedsgx
	install -D -m 644 -t $(@D) $(KIT_SDK)/Calls_t.c $(KIT_SDK)/Calls_u.c
	$(BIN)/nestedsgx hotcalls --calls $< $(@D)/Calls_t.c $(@D)/Calls_u.c

HOT_PROGRAMS := $(addprefix $(ADDONS)/hotcalls/,hotcalls.app hostile.app)
HOT_ENCLAVE := $(ADDONS)/hotcalls/enclave.enclave

$(HOT_PROGRAMS) $(HOT_ENCLAVE): KIT_CFLAGS += -I$(KIT_SDK) -Isdk-patches/hotcalls/runtime
$(HOT_ENCLAVE): SIGN_FLAGS := --threads 12
$(HOT_ENCLAVE:.enclave=.elf): $(ADDONS)/hotcalls/Calls_t_hot.c $(KIT_SDK)/trusted.c
$(HOT_PROGRAMS): $(ADDONS)/hotcalls/Calls_u_hot.c $(KIT_SDK)/untrusted.c $(wildcard $(HOT_TESTS)/*.h)
$(HOT_PROGRAMS): LDLIBS := -Wl,--wrap=sgx_destroy_enclave

$(ADDONS)/runtimes/enclave.enclave: SIGN_FLAGS := --any-attributes
$(ADDONS)/quotes/quotes.app $(ADDONS)/runtimes/runtimes.app: tests/cases/case.c
$(ADDONS)/quotes/quotes.app $(ADDONS)/runtimes/runtimes.app: KIT_CFLAGS += -Itests/cases
$(ADDONS)/runtimes/runtimes.app: | $(LIB)/intel-vendor.so
$(ADDONS)/runtimes/runtimes.app: LDLIBS := $(abspath $(LIB)/intel-vendor.so)
$(ADDONS)/quotes/quotes.app: | $(DCAP_LIBRARIES)
$(ADDONS)/quotes/quotes.app: LDLIBS := -L$(LIB)/dcap -Wl,-rpath,$(abspath $(LIB)/dcap) -lsgx_dcap_ql \
	-lsgx_dcap_quoteverify

UNIT_TARGETS += unit-dcap
.PHONY: unit-dcap

$(ADDONS)/quotes/symbols: sdk-patches/tests/quotes/symbols.c tests/cases/case.c | $(DCAP_LIBRARIES)
	@mkdir -p $(@D)
	$(CC) $(KIT_CFLAGS) -Itests/cases -pthread -o $@ $^ -L$(LIB)/dcap -Wl,-rpath,$(abspath $(LIB)/dcap) \
		-lsgx_dcap_quoteverify

unit-dcap: $(BUILD)/tests/run-cases $(ADDONS)/quotes/symbols
	$< --on-host $(ADDONS)/quotes/symbols

include tests/sqlite/sqlite.mk

test-addons: export HOTCALLS_ENCLAVE := $(HOT_ENCLAVE)

ADDON_CASES := $(HOT_PROGRAMS) $(ADDONS)/quotes/quotes.app \
	$(ADDONS)/runtimes/runtimes.app $(SQLITE)/sqlite.app

test-addons: $(BUILD)/tests/run-cases $(ADDON_CASES) $(HOT_ENCLAVE) $(ADDONS)/quotes/enclave.enclave \
		$(ADDONS)/runtimes/enclave.enclave $(SQLITE)/enclave.enclave
	FIRMWARE_MEASUREMENT=$(FIRMWARE_MEASUREMENT) $< $(ADDON_CASES) -- --cpus 2

HOT_JOINED := $(addprefix $(ADDONS)/hotcalls/,steps corners)
HOT_INSIDE := $(ADDONS)/hotcalls/inside.o
UNIT_TARGETS += unit-hotcalls
.PHONY: unit-hotcalls

$(HOT_JOINED) $(HOT_INSIDE): KIT_CFLAGS += -I$(KIT_SDK) -Isdk-patches/hotcalls/runtime

# The two bridges use the same names, so the enclave's are hidden.
$(HOT_INSIDE): $(HOT_TESTS)/enclave.c $(ADDONS)/hotcalls/Calls_t_hot.c
	$(CC) $(KIT_CFLAGS) -r -o $@ $^
	objcopy --keep-global-symbol=g_ecall_table $@

$(HOT_JOINED): $(ADDONS)/hotcalls/%: $(HOT_TESTS)/%.c $(HOT_INSIDE) $(ADDONS)/hotcalls/Calls_u_hot.c \
		$(wildcard $(HOT_TESTS)/*.h)
	$(CC) $(KIT_CFLAGS) -pthread -o $@ $(filter-out %.h,$^) -Wl,--wrap=sgx_destroy_enclave,-z,now

unit-hotcalls: $(BUILD)/tests/run-cases $(HOT_JOINED)
	$< --on-host $(HOT_JOINED)

XSAVEC := $(ADDONS)/xsavec
VM_TARGETS += test-xsavec
.PHONY: test-xsavec

$(XSAVEC)/enclave.enclave: SIGN_FLAGS := --any-attributes
$(XSAVEC)/enclave.elf $(XSAVEC)/xsavec.app: sdk-patches/tests/xsavec/round_trip.h
$(XSAVEC)/xsavec.app: tests/cases/case.c
$(XSAVEC)/xsavec.app: KIT_CFLAGS += -Itests/cases

test-xsavec: $(BUILD)/tests/run-cases $(XSAVEC)/xsavec.app $(XSAVEC)/enclave.enclave
	$< $(XSAVEC)/xsavec.app -- --sim xsavec=on

include tests/compat/compat.mk
