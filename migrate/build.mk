# The plugin for CRIU, the demo, and the tests that move enclaves between two machines.

APT_PACKAGES += criu iproute2
BUILD_TARGETS += $(LIB)/criu/nestedsgx.so $(LIB)/criu/gate.sh $(LIB)/nestedsgx-agent.service

MOVING := $(BUILD)/migrate/demo
MOVING_DEMO := $(addprefix $(MOVING)/,server.app client store.enclave)

.PHONY: demo-migrate

$(LIB)/criu/nestedsgx.so: migrate/criu/plugin.c guest-driver/include/nestedsgx.h
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -D_GNU_SOURCE -O2 -Wall -Wextra -Werror -Iguest-driver/include -shared -fPIC -o $@ $<

$(LIB)/criu/gate.sh: migrate/criu/gate.sh
	install -D $< $@

$(LIB)/nestedsgx-agent.service: migrate/nestedsgx-agent.service
	install -D -m 644 $< $@

$(MOVING)/server.app $(MOVING)/store.elf: migrate/demo/store.h
$(MOVING)/store.enclave: SIGN_FLAGS := --threads 4 --heap 8M

$(MOVING)/client: migrate/demo/client.c
	@mkdir -p $(@D)
	$(CC) $(KIT_CFLAGS) -pthread -o $@ $<

demo-migrate: all $(MOVING_DEMO)
	@migrate/demo/demo.sh $(MOVING)
