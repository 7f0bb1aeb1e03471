# The key service's demo, tests and benchmark. The service itself is part of the command.

HSM_PACKAGES := libbearssl-dev libp11-kit-dev softhsm2
TEST_APT_PACKAGES += $(HSM_PACKAGES) libnss3-tools opensc
VM_TARGETS += keyd-guests
BUILD_TARGETS += $(LIB)/nestedsgx-keyd.service

HSM := $(BUILD)/examples/hsm
HSM_PROGRAMS := $(addprefix $(HSM)/,teller.app counter.enclave other.enclave)
UNSTEADY_TOKEN := $(BUILD)/keyd/unsteady_token.so
TEST_TOKENS := $(UNSTEADY_TOKEN) $(addprefix $(BUILD)/keyd/,nss_token.so strict_token.so)

.PHONY: hsm-setup keyd-guests keyd-faults

$(LIB)/nestedsgx-keyd.service: keyd/nestedsgx-keyd.service
	install -D -m 644 $< $@

# Another product, whose sealing keys do not travel with the first.
$(HSM)/other.enclave: SIGN_FLAGS := --product 2
$(HSM)/other.enclave: $(HSM)/counter.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE)

$(TEST_TOKENS): $(BUILD)/keyd/%.so: keyd/tests/%.c
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra -Werror -shared -fPIC -o $@ $<

unit-workspace: $(TEST_TOKENS)

hsm-setup: all
	@vm/setup.sh packages $(HSM_PACKAGES)
	@$(MAKE) -s $(HSM_PROGRAMS) $(UNSTEADY_TOKEN)

keyd-guests: $(HSM_PROGRAMS)
	keyd/tests/guests.sh $(HSM)

# It is too slow for `make test`.
keyd-faults: hsm-setup
	@$(MAKE) -s $(MIGRATE_DEMO)
	keyd/tests/faults.sh $(HSM) $(abspath $(MIGRATE))
