#include <omp.h>
#include <signal.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/output.h"
#include "comm/world.h"
#include "options/completion.h"
#include "options/help.h"

typedef struct CommandEntry {
    const char *name;
    Command command;
    bool (*run)(Arena *arena, Options *options, Error *err);
    const char *summary, *examples;
    const char *operands; /* NULL: a run file */
} CommandEntry;

enum {
    COMMANDS_ON_ALL_RANKS =
        COMMAND_TRAIN | COMMAND_SCORE | COMMAND_GENERATE | COMMAND_RL | COMMAND_CONVERT | COMMAND_CHECK
};

static const CommandEntry commands[] = {
    {"train", COMMAND_TRAIN, command_train, "Pretrain or fine-tune a model. The same command again resumes",
     "  braid train --preset modern --hybrid-layer-pattern 'G-G-G-*-' --data-path texts/ --save runs/first\n"
     "  braid train --model HuggingFaceTB/SmolLM2-135M-Instruct --data-path pairs.jsonl --save runs/tuned\n"},
    {"rl", COMMAND_RL, command_rl, "Train a model on rewards for its own samples. The same command again resumes",
     "  braid rl examples/rl/digit.yaml --save runs/digit\n"
     "  braid rl --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt-data problems.jsonl --apply-chat-template "
     "--reward math --save runs/math\n"},
    {"score", COMMAND_SCORE, command_score, "Print each document's log-probabilities, then the loss",
     "  braid score --model runs/first/hf --data-path held-out.jsonl\n"},
    {"generate", COMMAND_GENERATE, command_generate, "Continue a prompt, or a file of them",
     "  braid generate --model runs/first/hf --prompt 'A compiler is' --temperature 0.7\n"
     "  braid generate --model runs/tuned/hf --data-path prompts.jsonl --json\n"},
    {"prepare", COMMAND_PREPARE, command_prepare, "Tokenise text into Megatron's .bin and .idx files",
     "  braid prepare --input corpus.jsonl --output-prefix corpus --tokenizer-model openai-community/gpt2 "
     "--append-eod\n"},
    {"peek", COMMAND_PEEK, command_peek, "Show the first rows that a run would train on",
     "  braid peek --model HuggingFaceTB/SmolLM2-135M-Instruct --data-path pairs.jsonl --rows 2\n"},
    {"plan", COMMAND_PLAN, command_plan, "Show a run's layers, parameters, FLOPs and memory, without data or a GPU",
     "  braid plan --preset modern --hybrid-layer-pattern 'G-G-G-*-' --hidden-size 1024 --device cuda\n"},
    {"check", COMMAND_CHECK, command_check, "Check a run's model on this device, in about a minute and without data",
     "  braid check --preset modern --hybrid-layer-pattern 'G-G-G-*-'\n"
     "  braid check --model HuggingFaceTB/SmolLM2-135M-Instruct --lora-rank 8 --bf16 --json\n"},
    {"convert", COMMAND_CONVERT, command_convert, "Write a model as a Hugging Face directory or a Megatron checkpoint",
     "  braid convert --model runs/first/iter_0000100 --output first-hf --to hf\n"
     "  braid convert --model runs/first/hf --output first-megatron --to megatron\n"},
    {"report", COMMAND_REPORT, command_report, "Compare runs on one self-contained web page",
     "  braid report runs/first runs/second --output report.html\n"
     "  braid report runs/gdn runs/kda --labels GDN KDA --title 'Two hybrids' --output study.html\n",
     .operands = "DIR..."},
};

static void print_usage(FILE *stream) {
    fputs("braid trains hybrid language models.\n\nUsage: braid COMMAND [run.yaml] [--flag VALUE]...\n\n", stream);
    for (size_t i = 0; i < COUNT(commands); i++) fprintf(stream, "  %-9s %s\n", commands[i].name, commands[i].summary);
    fputs("\n`braid COMMAND --help` has examples and flags; `braid flags` prints all flags as Markdown.\n"
          "`braid completion bash`, or zsh, prints a script for the shell; `braid --version` names the back ends.\n",
          stream);
}

static void print_help(const CommandEntry *entry) {
    printf("%s.\n\nUsage: braid %s %s [--flag VALUE]...\n\nExamples:\n%s", entry->summary, entry->name,
           entry->operands ? entry->operands : "[run.yaml]", entry->examples);
    options_write_help(stdout, entry->command);
}

static bool print_completion(const char *shell, Error *err) {
    unsigned all = 0;
    for (size_t i = 0; i < COUNT(commands); i++) all |= commands[i].command;
    return options_write_completion(stdout, shell, all, "completion flags --help --version", err);
}

static bool run_command(const CommandEntry *entry, int count, const char *const *arguments, Error *err) {
    if (options_ask_for_help(count, arguments)) {
        print_help(entry);
        return true;
    }
    Arena *arena = arena_new();
    Options *options = options_new(arena);
    bool ok = options_parse(options, entry->command, count, arguments, err);
    if (ok && world()->ranks > 1) options_derive_int(options, "threads", world_threads());
    if (ok && options_has(options, "threads")) omp_set_num_threads((int)options_int(options, "threads"));
    const bool idle = world()->rank > 0 && !(entry->command & COMMANDS_ON_ALL_RANKS);
    ok = ok && (idle || entry->run(arena, options, err));
    if (ok || world()->ranks == 1) arena_free(arena); /* releasing a GPU could wait for the other ranks for ever */
    return ok;
}

static bool dispatch(const char *name, int count, const char *const *arguments, Error *err) {
    for (size_t i = 0; i < COUNT(commands); i++) {
        if (strcmp(name, commands[i].name) == 0) return run_command(&commands[i], count, arguments, err);
    }
    if (strcmp(name, "help") == 0 || options_ask_for_help(1, &name)) {
        print_usage(stdout);
    } else if (strcmp(name, "--version") == 0) {
        puts("braid " BRAID_VERSION "\ncpu:  " CPU_BACK_END "\ncuda: " CUDA_BACK_END "\nmpi:  " MPI_BACK_END);
    } else if (strcmp(name, "completion") == 0) {
        return print_completion(count == 1 ? arguments[0] : "", err);
    } else if (strcmp(name, "flags") == 0) {
        const bool of_megatron = count > 0 && strcmp(arguments[0], "--megatron") == 0;
        (of_megatron ? options_write_megatron_table : options_write_reference)(stdout);
    } else {
        return user_error(err, "there is no command '%s'.\n`braid --help` lists them.", name);
    }
    return true;
}

int main(int count, char **arguments) {
    if (count < 2) {
        print_usage(stderr);
        return ERROR_USER;
    }
    signal(SIGXFSZ, SIG_IGN); /* a limit on the size of files is then an error, as a full disk is */
    Error err = {ERROR_SYSTEM, "unknown failure."};
    bool ok = world_start(print_error, &err);
    if (world()->rank == 0) log_set_sink(print_log_line, NULL);
    if (world()->rank > 0 && !freopen("/dev/null", "w", stdout)) ok = errno_error(&err, "open", "/dev/null");
    ok = ok && dispatch(arguments[1], count - 2, (const char *const *)arguments + 2, &err);
    if (ok && (fflush(stdout) != 0 || ferror(stdout))) ok = system_error(&err, "cannot write to standard output.");
    if (ok) return 0;
    world_fail(&err);
    return (int)err.kind;
}
