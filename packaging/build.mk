EXAMPLE := $(addprefix $(LIB)/example/,demo.app vault.enclave)
BUILD_TARGETS += $(LIB)/nestedsgx-policy.service $(LIB)/keep-firmware.sh $(EXAMPLE)

$(LIB)/nestedsgx-policy.service: packaging/nestedsgx-policy.service
	install -D -m 644 $< $@

$(LIB)/keep-firmware.sh: packaging/keep-firmware.sh
	install -D $< $@

$(EXAMPLE): $(LIB)/example/%: $(BUILD)/examples/secret/%
	install -D $< $@
