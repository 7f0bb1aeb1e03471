TEST_PROGRAMS += $(patsubst %,$(BUILD)/keyd/%_token.so,unsteady nss strict) example-hsm example-migrate $(EXAMPLES)/hsm/other.enclave

# The counter as another product, whose sealing keys do not travel with the first.
$(EXAMPLES)/hsm/other.enclave: $(EXAMPLES)/hsm/counter.elf $(KIT_SIGNER) $(KIT_KEY)
	$(SIGN_ENCLAVE) --product 2

$(BUILD)/keyd/%_token.so: keyd/tests/%_token.c
	$(COMPILE) -shared -fPIC $<
