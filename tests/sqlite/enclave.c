/* SQLite in an enclave. A database is in the enclave's memory, or in the host's one file. */
#include <string.h>

#include "database.h"
#include "enclave.h"
#include "sqlite3.h"

static int transfer(enum database_ocall way, char *bytes, int size, sqlite3_int64 offset)
{
	for (int done = 0; done < size; done += CHUNK_BYTES) {
		int part = size - done < CHUNK_BYTES ? size - done : CHUNK_BYTES;
		struct chunk chunk = { .offset = offset + done };

		if (way == OCALL_WRITE)
			memcpy(chunk.bytes, bytes + done, part);
		long moved = ocall(way, &chunk, offsetof(struct chunk, bytes) + part);

		if (way == OCALL_READ)
			memcpy(bytes + done, chunk.bytes, part);
		if (moved != part)
			return way == OCALL_READ && moved >= 0 ? SQLITE_IOERR_SHORT_READ : SQLITE_IOERR;
	}
	return SQLITE_OK;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"

static int file_read(sqlite3_file *file, void *to, int size, sqlite3_int64 offset)
{
	memset(to, 0, size);
	return transfer(OCALL_READ, to, size, offset);
}

static int file_write(sqlite3_file *file, const void *from, int size, sqlite3_int64 offset)
{
	return transfer(OCALL_WRITE, (char *)from, size, offset);
}

static int file_truncate(sqlite3_file *file, sqlite3_int64 size)
{
	return ocall(OCALL_TRUNCATE, &size, sizeof(size)) ? SQLITE_IOERR : SQLITE_OK;
}

static int file_size(sqlite3_file *file, sqlite3_int64 *size)
{
	*size = ocall(OCALL_SIZE, NULL, 0);
	return *size < 0 ? SQLITE_IOERR : SQLITE_OK;
}

/* One connection and a journal in memory leave nothing to lock, sync or look for. */
static int nothing(sqlite3_file *file) { return 0; }
static int nothing_at_level(sqlite3_file *file, int level) { return SQLITE_OK; }
static int file_reserved(sqlite3_file *file, int *reserved) { return *reserved = 0; }
static int file_control(sqlite3_file *file, int operation, void *data) { return SQLITE_NOTFOUND; }
static int vfs_access(sqlite3_vfs *vfs, const char *name, int flags, int *found) { return *found = 0; }
static int vfs_random(sqlite3_vfs *vfs, int size, char *bytes) { return 0; }

static const sqlite3_io_methods methods = {
	.iVersion = 1, .xClose = nothing, .xRead = file_read, .xWrite = file_write,
	.xTruncate = file_truncate, .xSync = nothing_at_level, .xFileSize = file_size,
	.xLock = nothing_at_level, .xUnlock = nothing_at_level, .xCheckReservedLock = file_reserved,
	.xFileControl = file_control, .xSectorSize = nothing, .xDeviceCharacteristics = nothing,
};

static int vfs_open(sqlite3_vfs *vfs, const char *name, sqlite3_file *file, int flags, int *granted)
{
	file->pMethods = flags & SQLITE_OPEN_MAIN_DB ? &methods : NULL;
	return file->pMethods ? SQLITE_OK : SQLITE_CANTOPEN;
}

static int vfs_path(sqlite3_vfs *vfs, const char *name, int size, char *path)
{
	sqlite3_snprintf(size, path, "%s", name);
	return SQLITE_OK;
}

int sqlite3_os_init(void)
{
	static sqlite3_vfs vfs = {
		.iVersion = 1, .szOsFile = sizeof(sqlite3_file), .mxPathname = 256, .zName = "ocall",
		.xOpen = vfs_open, .xAccess = vfs_access, .xFullPathname = vfs_path,
		.xRandomness = vfs_random,
	};

	return sqlite3_vfs_register(&vfs, 1);
}

int sqlite3_os_end(void) { return SQLITE_OK; }

static int send_row(void *unused, int count, char **values, char **names)
{
	char row[1024] = "";

	for (int i = 0; i < count; i++)
		sqlite3_snprintf(sizeof(row) - strlen(row), row + strlen(row), "%s%c", values[i],
				 i + 1 < count ? '|' : '\n');
	return ocall(OCALL_ROW, row, strlen(row));
}

long enclave_main(unsigned long function, void *argument)
{
	static sqlite3 *database;
	struct query query;

	if (!copy_in(&query, argument, sizeof(query)))
		return SQLITE_MISUSE;
	query.file[sizeof(query.file) - 1] = query.sql[sizeof(query.sql) - 1] = 0;
	if (!database &&
	    (sqlite3_config(SQLITE_CONFIG_HEAP, enclave_heap(), (int)enclave_heap_size(), 32) ||
	     sqlite3_open(query.file, &database) ||
	     sqlite3_exec(database, "pragma journal_mode = memory", NULL, NULL, NULL)))
		return SQLITE_CANTOPEN;
	return sqlite3_exec(database, query.sql, send_row, NULL, NULL);
}
