BUILD_TARGETS += $(LIB)/libnestedsgx_verify.so $(LIB)/include/nestedsgx_verify.h

# Built together with the command, so that both use one build of their dependencies.
$(LIB)/libnestedsgx_verify.so: FORCE
	$(CARGO) build --locked --release -p nestedsgx -p nestedsgx-attest-c
	install -C -D $(RELEASE)/libnestedsgx_verify.so $@

$(LIB)/include/nestedsgx_verify.h: attest/c/nestedsgx_verify.h
	install -D -m 644 $< $@

