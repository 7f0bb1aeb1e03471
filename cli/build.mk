BUILD_TARGETS += $(BIN)/nestedsgx

RELEASE_PACKAGES += nestedsgx
$(BIN)/nestedsgx: release-packages
	install -C -D $(RELEASE)/nestedsgx $@

TEST_PROGRAMS += $(BUILD)/cli/tests/hold.app $(BUILD)/examples/secret/vault.enclave
