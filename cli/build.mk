BUILD_TARGETS += $(BIN)/nestedsgx

$(BIN)/nestedsgx: FORCE
	$(CARGO) build --locked --release -p nestedsgx
	install -C -D $(RELEASE)/nestedsgx $@

vm-workspace: $(BUILD)/cli/tests/hold.app $(BUILD)/examples/secret/vault.enclave
