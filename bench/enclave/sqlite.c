/* SQLite in memory, under YCSB's workload A: records of 1 KB, and as many reads as updates. */
#include "sqlite3.h"
#include "workloads.h"

#define RECORDS 200
#define OPERATIONS 1000
#define RECORD_BYTES 1000
#define HEAP_BYTES (16 << 20)

static int no_randomness(sqlite3_vfs *vfs, int size, char *bytes)
{
	(void)vfs, (void)size, (void)bytes;
	return 0;
}

/* A database in memory opens no file. */
int sqlite3_os_init(void)
{
	static sqlite3_vfs vfs = {
		.iVersion = 1, .szOsFile = sizeof(sqlite3_file), .mxPathname = 256, .zName = "none",
		.xRandomness = no_randomness,
	};

	return sqlite3_vfs_register(&vfs, 1);
}

int sqlite3_os_end(void) { return SQLITE_OK; }

static uint64_t operate(sqlite3_stmt *insert, sqlite3_stmt *update, sqlite3_stmt *select, long scale)
{
	uint32_t record[RECORD_BYTES / sizeof(uint32_t)] = { 0 };
	long records = RECORDS * scale;
	uint64_t random = 1, sum = 0;

	for (long i = 0; i < records + OPERATIONS * scale; i++) {
		sqlite3_stmt *statement = i < records ? insert : i % 2 ? update : select;

		record[0] = next_random(&random);
		sqlite3_bind_int64(statement, 1, i < records ? i : record[0] % records);
		if (statement != select)
			sqlite3_bind_blob(statement, 2, record, sizeof(record), SQLITE_STATIC);
		if (sqlite3_step(statement) != (statement == select ? SQLITE_ROW : SQLITE_DONE))
			return 0;
		if (statement == select)
			sum += *(const uint8_t *)sqlite3_column_blob(statement, 0);
		sqlite3_reset(statement);
	}
	return sum;
}

uint64_t sqlite_workload(long scale, void *heap)
{
	sqlite3_stmt *insert, *update, *select;
	sqlite3 *database;

	if (sqlite3_config(SQLITE_CONFIG_HEAP, heap, HEAP_BYTES, 32) || sqlite3_open(":memory:", &database) ||
	    sqlite3_exec(database, "create table t(key integer primary key, value)", NULL, NULL, NULL) ||
	    sqlite3_prepare_v2(database, "insert into t values(?1, ?2)", -1, &insert, NULL) ||
	    sqlite3_prepare_v2(database, "update t set value = ?2 where key = ?1", -1, &update, NULL) ||
	    sqlite3_prepare_v2(database, "select value from t where key = ?1", -1, &select, NULL))
		return 0;
	uint64_t sum = operate(insert, update, select, scale);

	sqlite3_finalize(insert);
	sqlite3_finalize(update);
	sqlite3_finalize(select);
	return sqlite3_close(database) || sqlite3_shutdown() ? 0 : sum;
}
