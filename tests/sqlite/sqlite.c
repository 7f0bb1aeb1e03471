/* Runs SQL in the SQLite enclave. Debian's sqlite3 command is the witness for its answers and files. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "case.h"
#include "database.h"
#include "host.h"

enum { SQLITE_OK = 0, SQLITE_NOMEM = 7, SQLITE_CONSTRAINT = 19 };

#define FILL(rows)                                                                                   \
	"create table t(id integer primary key, k integer, name text unique);"                       \
	"with recursive n(i) as (select 1 union all select i + 1 from n where i < " #rows ")"        \
	"insert into t select i, i * 7919 % 101, printf('%08x', i * 2654435761 % 4294967296) from n;" \
	"create index by_k on t(k);"                                                                 \
	"update t set k = k + 1 where id % 3 = 0; delete from t where id % 10 = 0;"
#define SURVEY                                                                                \
	"select count(*), sum(k), min(name), max(name), round(avg(k) / 3, 4) from t;"         \
	"select k, count(*), sum(id) from t group by k order by 2 desc, 1 limit 5;"           \
	"select count(*) from t a join t b on b.id = a.k where a.name like '%a%';"            \
	"pragma integrity_check;"

static struct enclave enclave;
static char database[64] = ":memory:", rows[4096];
static int file = -1;

static long serve(unsigned long function, void *data, size_t size)
{
	struct chunk *chunk = data;

	switch (function) {
	case OCALL_ROW:
		CHECK(strlen(rows) + size < sizeof(rows));
		strncat(rows, data, size);
		return 0;
	case OCALL_READ:
		return pread(file, chunk->bytes, size - offsetof(struct chunk, bytes), chunk->offset);
	case OCALL_WRITE:
		return pwrite(file, chunk->bytes, size - offsetof(struct chunk, bytes), chunk->offset);
	case OCALL_SIZE:
		return lseek(file, 0, SEEK_END);
	case OCALL_TRUNCATE:
		return ftruncate(file, chunk->offset);
	default:
		FAIL("OCALL %lu", function);
	}
}

static void load(void)
{
	enclave_load(&enclave, beside_program("enclave.enclave"));
	enclave.ocall = serve;
}

static long execute(const char *sql)
{
	struct query query;

	strcpy(query.file, database);
	CHECK(snprintf(query.sql, sizeof(query.sql), "%s", sql) < (int)sizeof(query.sql));
	rows[0] = 0;
	return enclave_call(&enclave, 0, 0, &query);
}

/* The enclave's last rows are those that the sqlite3 command gives. */
static void check_rows_of(const char *sql)
{
	char expected[sizeof(rows)] = "";

	CHECK(!setenv("DATABASE", database, 1) && !setenv("SQL", sql, 1));
	FILE *witness = popen("sqlite3 -batch -init /dev/null \"$DATABASE\" \"$SQL\"", "r");

	CHECK(witness && fread(expected, 1, sizeof(expected) - 1, witness) > 0 && !pclose(witness));
	if (strcmp(rows, expected) || !strstr(rows, "\nok\n"))
		FAIL("the enclave gave\n%sand sqlite3 gave\n%s", rows, expected);
}

CASE(a_database_in_the_enclave_gives_the_same_answers_as_outside)
{
	load();
	CHECK_EQ(execute(FILL(3000) SURVEY), SQLITE_OK);
	check_rows_of(FILL(3000) SURVEY);

	CHECK_EQ(execute("insert into t select id + 9000, 0, name from t"), SQLITE_CONSTRAINT);
	CHECK_EQ(execute("begin; delete from t; rollback"), SQLITE_OK);
	CHECK_EQ(execute("select zeroblob(100000000) || 'x'"), SQLITE_NOMEM);
	CHECK_EQ(execute(SURVEY), SQLITE_OK);
	check_rows_of(FILL(3000) SURVEY);
}

CASE(a_database_written_by_ocalls_opens_outside_and_in_a_new_enclave)
{
	file = mkstemp(strcpy(database, "/run/sqlite-XXXXXX"));
	CHECK(file >= 0);
	load();
	CHECK_EQ(execute(FILL(2000)), SQLITE_OK);
	enclave_destroy(&enclave);
	load();
	CHECK_EQ(execute(SURVEY), SQLITE_OK);
	CHECK(!strncmp(rows, "1800|", 5));
	check_rows_of(SURVEY);
}
