# The plugin for CRIU, the demo, and the tests that move enclaves between two machines.

APT_PACKAGES += criu iproute2 nftables
BUILD_TARGETS += $(LIB)/criu/nestedsgx.so $(LIB)/criu/gate.sh $(LIB)/nestedsgx-agent.service

MIGRATE := $(BUILD)/examples/migrate
MIGRATE_DEMO := $(addprefix $(MIGRATE)/,server.app client store.enclave)

$(LIB)/criu/nestedsgx.so: migrate/criu/plugin.c guest-driver/include/nestedsgx.h
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra -Werror -Iguest-driver/include -shared -fPIC -o $@ $<

$(LIB)/criu/gate.sh: migrate/criu/gate.sh
	install -D $< $@

$(LIB)/nestedsgx-agent.service: migrate/nestedsgx-agent.service
	install -D -m 644 $< $@

MIGRATE_TESTS := $(MIGRATE_DEMO) $(addprefix $(MIGRATE)/,family.app small.enclave medium.enclave relay)
TEST_APT_PACKAGES += systemd
VM_TARGETS += migrate-moving
.PHONY: migrate-moving migrate-interference migrate-peers migrate-round-trips migrate-faults

$(MIGRATE)/family.app: $(BUILD)/migrate/tests/family.app
	cp $< $@

$(BUILD)/migrate/tests/family.app: examples/migrate/store.h
$(MIGRATE)/small.enclave: SIGN_FLAGS := --threads 4 --heap 64K
$(MIGRATE)/medium.enclave: SIGN_FLAGS := --threads 4 --heap 4M
$(MIGRATE)/small.enclave $(MIGRATE)/medium.enclave: $(MIGRATE)/store.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

$(MIGRATE)/relay: migrate/tests/relay.c
	@mkdir -p $(@D)
	$(CC) $(KIT_CFLAGS) -o $@ $< -lssl

migrate-moving migrate-interference migrate-peers: migrate-%: $(MIGRATE_TESTS)
	migrate/tests/$*.sh $(MIGRATE)

UNIT_TARGETS += unit-criu
.PHONY: unit-criu

$(BUILD)/migrate/tests/new_criu: migrate/tests/new_criu.c tests/cases/case.c migrate/criu/plugin.c
	@mkdir -p $(@D)
	$(CC) $(KIT_CFLAGS) -Itests/cases -Iguest-driver/include -o $@ $< tests/cases/case.c

unit-criu: $(BUILD)/tests/run-cases $(BUILD)/migrate/tests/new_criu
	$< --on-host $(word 2,$^)

# These are too slow for `make test`.
migrate-round-trips: all
	@HOPS=2 $(MAKE) migrate-moving

migrate-faults: all
	@$(TALLY) migrate-interference migrate-peers

.PHONY: migrate-runtimes
migrate-runtimes: all
	@mkdir -p $(MIGRATE)
	HOTCALLS_ENCLAVE=$(COMPAT)/hotcalls.signed.so migrate/tests/runtimes.sh $(MIGRATE)

ifdef SGX_SDK
migrate-runtimes: $(MIGRATE)/sdk $(BUILD)/compat/hotcalls.signed.so

$(MIGRATE)/sdk: migrate/tests/sdk.c $(BUILD)/compat/Calls_u_hot.c
	@mkdir -p $(@D)
	$(SDK_APP) -I$(HOT_TESTS) -Isdk-patches/hotcalls/runtime -Wl,--wrap=sgx_destroy_enclave
endif

include migrate/split/split.mk

ifdef GRAMINE
migrate-runtimes: $(MIGRATE)/gramine/gramine.sig

$(MIGRATE)/gramine/gramine.sig: migrate/tests/gramine.c migrate/tests/gramine.manifest.template $(KIT_KEY)
	@mkdir -p $(@D)
	musl-gcc -O2 -Wall -Wextra -Werror -o $(@D)/gramine $<
	cd $(@D) && $(GRAMINE)/bin/gramine-manifest $(abspath $(filter %.template,$^)) gramine.manifest
	cd $(@D) && $(GRAMINE)/bin/gramine-sgx-sign --key $(abspath $(KIT_KEY)) --manifest gramine.manifest \
		--output gramine.manifest.sgx >/dev/null
endif
