/* Help, made from the tables. */
#include "cli.h"

#include <string.h>

static void show_indented(FILE *out, const char *lines)
{
    for (size_t length; *lines; lines += length + (lines[length] == '\n')) {
        length = strcspn(lines, "\n");
        fprintf(out, "  %.*s\n", (int)length, lines);
    }
}

static int show_synopsis(FILE *out, const command *c, int name_width)
{
    int width = fprintf(out, "%-*s", name_width, c->name);
    for (size_t i = 0; i < MAX_OPERANDS && c->operands[i]; i++)
        width += fprintf(out, " %s", c->operands[i]);
    return width;
}

static void show_sources(FILE *out)
{
    fputs(
        "\nA source is a file, any one shard, a folder at or near the model, or a hub name\n"
        "(org/name[@revision]). Exit codes: 0 done, 1 the answer is no, 2 it could not be done.\n",
        out);
}

void show_overview(FILE *out)
{
    fputs("tonsor: open, check, convert and cut LLM checkpoints\n\n"
          "Usage: tonsor COMMAND [ARGUMENTS]\n"
          "       tonsor COMMAND --help\n"
          "       tonsor --version\n\nCommands:\n",
          out);
    for (size_t i = 0; command_at(i); i++) {
        fputs("  ", out);
        int width = show_synopsis(out, command_at(i), 8);
        fprintf(out, "%*s%s\n", 19 - width, "", command_at(i)->summary);
    }
    fputs("\nExamples:\n", out);
    for (size_t i = 0; command_at(i); i++)
        fprintf(out, "  %.*s\n", (int)strcspn(command_at(i)->examples, "\n"),
                command_at(i)->examples);
    show_sources(out);
}

void show_help(const command *c)
{
    printf("tonsor %s: %s\n\nUsage: tonsor ", c->name, c->summary);
    show_synopsis(stdout, c, 0);
    printf(" [OPTIONS] [KEY=VALUE...]\n\n%s\n\nExamples:\n", c->description);
    show_indented(stdout, c->examples);

    const char *heading = NULL;
    const option_row *option;
    for (size_t i = 0; (option = option_at(c, i)); i++) {
        const char *own = option->group == FOR_WRITERS                 ? "Writing"
                          : option->group & (FOR_WINDOWS | FOR_ENGINE) ? "Running"
                          : option->group == FOR_READERS               ? "Reading"
                          : option->group == FOR_ALL                   ? "General"
                                                                       : "Options";
        if (!heading || strcmp(heading, own) != 0)
            printf("\n%s:\n", heading = own);
        int width = printf("  --%s %s", option->name, option->value ? option->value : "");
        printf("%*s%s\n", 25 - width, "", option->help);
    }
    show_sources(stdout);
}
