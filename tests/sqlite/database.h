/* The interface of the SQLite enclave. */
#include <stdint.h>

/* The ECALL runs one or more statements, and returns SQLite's result code. */
struct query {
	char file[64], sql[2048];
};

enum database_ocall { OCALL_ROW, OCALL_READ, OCALL_WRITE, OCALL_SIZE, OCALL_TRUNCATE };

#define CHUNK_BYTES 2048

struct chunk {
	int64_t offset;
	char bytes[CHUNK_BYTES];
};
