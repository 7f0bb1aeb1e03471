# The key service is part of the command. These are its unit file, and what its tests load.

BUILD_TARGETS += $(LIB)/nestedsgx-keyd.service
TEST_TOKENS := $(patsubst %,$(BUILD)/keyd/%_token.so,unsteady nss strict)
TEST_PROGRAMS += $(TEST_TOKENS) example-hsm example-migrate $(EXAMPLES)/hsm/other.enclave

$(LIB)/nestedsgx-keyd.service: keyd/nestedsgx-keyd.service
	install -D -m 644 $< $@

# The counter as another product, whose sealing keys do not travel with the first.
$(EXAMPLES)/hsm/other.enclave: $(EXAMPLES)/hsm/counter.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE) --product 2

$(TEST_TOKENS): $(BUILD)/keyd/%.so: keyd/tests/%.c
	mkdir -p $(@D) && $(CC) -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra -Werror -shared -fPIC -o $@ $<
