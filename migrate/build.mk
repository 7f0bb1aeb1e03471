# The plugin for CRIU, the agent's unit, and the programs for the tests of migration.

APT_PACKAGES += criu iproute2 nftables
TEST_APT_PACKAGES += redis-server systemd
BUILD_TARGETS += $(addprefix $(LIB)/,criu/nestedsgx.so criu/gate.sh nestedsgx-agent.service include/enclave_protection.h)

$(LIB)/criu/nestedsgx.so: migrate/criu/plugin.c guest-driver/include/nestedsgx.h
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra -Werror -Iguest-driver/include -shared -fPIC -o $@ $<

$(LIB)/criu/gate.sh: migrate/criu/gate.sh
	install -D $< $@

$(LIB)/nestedsgx-agent.service: migrate/nestedsgx-agent.service
	install -D -m 644 $< $@

$(LIB)/include/enclave_protection.h: sdk-patches/protection/enclave_protection.h
	install -D -m 644 $< $@

MIGRATE := $(BUILD)/examples/migrate
SPLIT := $(BUILD)/examples/split
MIGRATE_TESTS := $(BUILD)/tests/migrate
MIGRATE_TOOLS := $(addprefix $(MIGRATE_TESTS)/,counter new_criu relay stepper)
MIGRATE_ENCLAVES := $(foreach size,small medium,$(MIGRATE)/$(size).enclave $(SPLIT)/$(size).enclave)
TEST_PROGRAMS += $(MIGRATE_TOOLS) $(MIGRATE_ENCLAVES) $(MIGRATE_TESTS)/family.app $(MIGRATE)/server.app \
	$(MIGRATE)/client $(SPLIT)/reader.app

$(MIGRATE)/small.enclave: SIGN_FLAGS := --threads 4 --heap 64K
$(MIGRATE)/medium.enclave: SIGN_FLAGS := --threads 4 --heap 4M
$(MIGRATE)/small.enclave $(MIGRATE)/medium.enclave: $(MIGRATE)/store.elf
$(SPLIT)/small.enclave: SIGN_FLAGS := --threads 2 --heap 256K
$(SPLIT)/medium.enclave: SIGN_FLAGS := --threads 2 --heap 20M
$(SPLIT)/small.enclave $(SPLIT)/medium.enclave: $(SPLIT)/book.elf
$(MIGRATE_ENCLAVES): $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

$(MIGRATE_TESTS)/family.app: examples/migrate/store.h
$(MIGRATE_TESTS)/new_criu: tests/cases/case.c migrate/criu/plugin.c
$(MIGRATE_TOOLS): $(BUILD)/%: %.c
	@mkdir -p $(@D)
	$(CC) $(KIT_CFLAGS) -Itests/cases -Iguest-driver/include -o $@ $(filter tests/%.c,$^) -lssl

ifdef SGX_SDK
SLOW_TEST_PROGRAMS += $(MIGRATE_TESTS)/sdk $(BUILD)/compat/hotcalls.signed.so
$(MIGRATE_TESTS)/sdk: tests/migrate/sdk.c $(BUILD)/compat/Calls_u_hot.c
	@mkdir -p $(@D)
	$(SDK_APP) -I$(HOT_TESTS) -Isdk-patches/hotcalls/runtime -Wl,--wrap=sgx_destroy_enclave
endif

ifdef GRAMINE
SLOW_TEST_PROGRAMS += $(MIGRATE_TESTS)/gramine/gramine.sig
$(MIGRATE_TESTS)/gramine/gramine.sig: tests/migrate/gramine.c tests/migrate/gramine.manifest.template $(KIT_KEY)
	@mkdir -p $(@D)
	musl-gcc -O2 -Wall -Wextra -Werror -o $(@D)/gramine $<
	cd $(@D) && $(GRAMINE)/bin/gramine-manifest $(abspath $(filter %.template,$^)) gramine.manifest
	cd $(@D) && $(GRAMINE)/bin/gramine-sgx-sign --key $(abspath $(KIT_KEY)) --manifest gramine.manifest \
		--output gramine.manifest.sgx >/dev/null
endif
