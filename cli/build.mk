BUILD_TARGETS += $(BIN)/nestedsgx

$(BIN)/nestedsgx: FORCE
	$(CARGO) build --locked --release -p nestedsgx
	install -C -D $(RELEASE)/nestedsgx $@
