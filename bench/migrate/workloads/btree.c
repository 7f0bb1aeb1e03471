/* A B+ tree of 1 KiB nodes, loaded in bulk. A step looks up a key and updates its value. */
#include "kind.h"

#define ORDER 63

/* In a leaf, a value is the key's hash above a count of writes. Elsewhere it is a child's index. */
static struct node {
	uint64_t height, count, keys[ORDER], values[ORDER];
} *nodes, *root;
static uint64_t elements;

static uint64_t key_of(uint64_t element)
{
	return 4 * element + mix(element) % 4;
}

static bool is_right(const struct node *leaf, size_t i, uint64_t key)
{
	return leaf->keys[i] == key && leaf->values[i] >> 32 == mix(key) >> 32;
}

static void fill(void *heap, size_t bytes)
{
	/* Each level above may have one node that is not full. */
	size_t leaves = (bytes / sizeof(*nodes) - 8) * (ORDER - 1) / ORDER, first = 0, end = leaves;

	nodes = heap;
	elements = 0;
	for (struct node *leaf = nodes; leaf < nodes + leaves; leaf++) {
		leaf->height = 0;
		leaf->count = ORDER;
		for (size_t i = 0; i < ORDER; i++) {
			leaf->keys[i] = key_of(elements++);
			leaf->values[i] = mix(leaf->keys[i]) >> 32 << 32;
		}
	}
	while (end - first > 1) {
		for (size_t level_end = end; first < level_end; end++) {
			struct node *node = &nodes[end];

			node->height = nodes[first].height + 1;
			for (node->count = 0; node->count < ORDER && first < level_end; first++) {
				node->keys[node->count] = nodes[first].keys[0];
				node->values[node->count++] = first;
			}
		}
	}
	root = &nodes[first];
}

/* The place of the last key that is not above this one. */
static size_t search(const struct node *node, uint64_t key)
{
	size_t low = 0, high = node->count;

	while (high - low > 1) {
		size_t middle = (low + high) / 2;

		if (node->keys[middle] <= key)
			low = middle;
		else
			high = middle;
	}
	return low;
}

static long step(uint64_t number)
{
	uint64_t key = key_of(mix(number) % elements);
	struct node *node = root;
	size_t i;

	for (i = search(node, key); node->height; i = search(node, key))
		node = &nodes[node->values[i]];
	if (!is_right(node, i, key))
		return -1;
	node->values[i]++;
	return 1;
}

/* In order. `next` is the element that must come next. */
static long walk(const struct node *node, uint64_t *next)
{
	long writes = 0, more;

	for (size_t i = 0; i < node->count; i++) {
		uint64_t key = key_of(*next);

		if (node->height) {
			more = node->keys[i] == key ? walk(&nodes[node->values[i]], next) : -1;
		} else {
			more = is_right(node, i, key) ? (long)(uint32_t)node->values[i] : -1;
			++*next;
		}
		if (more < 0)
			return -1;
		writes += more;
	}
	return writes;
}

static long verify(void)
{
	uint64_t next = 0;
	long writes = walk(root, &next);

	return next == elements ? writes : -1;
}

const struct kind btree = { "btree", fill, step, verify };
