/* Runs the frozen effect on one channel of float samples, from standard input to standard output.
 * The loop is what an audio callback would do: it allocates nothing, and updates the block and the
 * state in place. */

#include <stdio.h>
#include <stdlib.h>

#include "overdrive.h"

enum { kBlock = 64, kUnits = 16 };

int main(void) {
  float block[kBlock], state[kUnits] = {0};
  void* workspace = malloc(overdrive_workspace_size(kBlock));
  size_t count;
  while ((count = fread(block, sizeof(float), kBlock, stdin)) > 0) {
    const int code = overdrive_run(workspace, (int64_t)count, block, state, block, state);
    if (code != 0) {
      fprintf(stderr, "%s\n", overdrive_error(code));
      return 1;
    }
    if (fwrite(block, sizeof(float), count, stdout) != count) {
      return 1;
    }
  }
  free(workspace);
  return 0;
}
