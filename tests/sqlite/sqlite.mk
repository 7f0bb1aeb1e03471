SQLITE := $(BUILD)/tests/sqlite
SQLITE_SOURCE := $(SQLITE)/source
TEST_PROGRAMS += $(SQLITE)/sqlite.app $(SQLITE)/enclave.enclave

$(SQLITE_SOURCE)/sqlite3.c: tests/sqlite/source/Cargo.toml
	crate=$$($(CARGO) metadata --locked --format-version 1 | grep -o '[^"]*/libsqlite3-sys-[0-9.]*/Cargo.toml') && \
		install -D -m 644 -t $(@D) "$${crate%/*}"/sqlite3/sqlite3.[ch]

# Not optimised, which would take most of a minute.
$(SQLITE)/sqlite3.o: $(SQLITE_SOURCE)/sqlite3.c
	$(CC) -c -o $@ $< -ffreestanding -fno-stack-protector -fPIE -fvisibility=hidden \
		$(addprefix -DSQLITE_,OS_OTHER THREADSAFE=0 ZERO_MALLOC ENABLE_MEMSYS5 TEMP_STORE=3 \
		OMIT_LOCALTIME OMIT_LOAD_EXTENSION OMIT_WAL)

$(SQLITE)/enclave.elf: tests/sqlite/string.c tests/sqlite/database.h $(SQLITE)/sqlite3.o
$(SQLITE)/enclave.elf: KIT_CFLAGS += -I$(SQLITE_SOURCE) $(SQLITE)/sqlite3.o
$(SQLITE)/enclave.enclave: SIGN_FLAGS := --heap 8M --stack 256K
$(SQLITE)/sqlite.app: tests/sqlite/database.h tests/cases/case.c
$(SQLITE)/sqlite.app: KIT_CFLAGS += -Itests/cases
