/* Trains a small hybrid on a file of text, and continues a prompt with it.
 *     cc train_and_generate.c $(pkg-config --cflags --libs braid) && ./a.out text.txt 'Once upon' */
#include <braid.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **arguments) {
    if (count != 3) {
        fputs("usage: train_and_generate TEXT-FILE PROMPT\n", stderr);
        return 2;
    }
    const char *run[] = {"--preset=modern",   "--hybrid-layer-pattern=G-*-",
                         "--hidden-size=64",  "--seq-length=64",
                         "--train-iters=100", "--save=runs/c",
                         "--data-path",       arguments[1]};
    const char *sampling[] = {"--model=runs/c/hf", "--max-new-tokens=80", "--temperature=0"};

    braid_error error;
    braid_tokens prompt, added;
    braid_model *model = NULL;
    const char *text = NULL;
    if (braid_train(run, sizeof run / sizeof *run, NULL, NULL, &error))
        model = braid_open(sampling, sizeof sampling / sizeof *sampling, false, &error);
    if (model && braid_encode(model, arguments[2], strlen(arguments[2]), &prompt, &error) &&
        braid_generate(model, prompt.ids, prompt.count, 0, &added, &error))
        text = braid_decode(model, added.ids, added.count, NULL, &error);
    fprintf(text ? stdout : stderr, "%s%s\n", text ? arguments[2] : "", text ? text : error.message);
    braid_close(model);
    return text ? 0 : error.status;
}
