BUILD_TARGETS += $(LIB)/libnestedsgx_verify.so $(LIB)/include/nestedsgx_verify.h
UNIT_TARGETS += unit-attest-c

# Built together with the command, so that both use one build of their dependencies.
RELEASE_PACKAGES += nestedsgx-attest-c
$(LIB)/libnestedsgx_verify.so: release-packages
	install -C -D $(RELEASE)/libnestedsgx_verify.so $@

$(LIB)/include/nestedsgx_verify.h: attest/c/nestedsgx_verify.h
	install -D -m 644 $< $@

$(BUILD)/attest/api-test: attest/c/tests/api.c $(LIB)/libnestedsgx_verify.so \
		$(LIB)/include/nestedsgx_verify.h
	@mkdir -p $(@D)
	$(CC) -std=c11 -Wall -Wextra -Werror -fsanitize=address -I$(LIB)/include -o $@ $< \
		-L$(LIB) -lnestedsgx_verify -Wl,-rpath,'$(abspath $(LIB))'

.PHONY: unit-attest-c
unit-attest-c: $(BUILD)/attest/api-test
	$< attest/samples ../shared/snp-reports
