BUILD_TARGETS += $(LIB)/libnestedsgx_verify.so $(LIB)/include/nestedsgx_verify.h
TEST_PROGRAMS += $(BUILD)/attest/c/tests/api

# Built together with the command, so that both use one build of their dependencies.
RELEASE_PACKAGES += nestedsgx-attest-c
$(LIB)/libnestedsgx_verify.so: release-packages
	install -C -D $(RELEASE)/libnestedsgx_verify.so $@

$(LIB)/include/nestedsgx_verify.h: attest/c/nestedsgx_verify.h
	install -D -m 644 $< $@

$(BUILD)/attest/c/tests/api: attest/c/tests/api.c tests/cases/case.c $(LIB)/libnestedsgx_verify.so \
		$(LIB)/include/nestedsgx_verify.h
	mkdir -p $(@D) && $(CC) -std=c11 -D_GNU_SOURCE -Wall -Wextra -Werror -fsanitize=address -I$(LIB)/include \
		-Itests/cases -o $@ $(filter %.c,$^) -L$(LIB) -lnestedsgx_verify -Wl,-rpath,'$(abspath $(LIB))'
