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
    fputs("\nA source is a file, any one shard, a folder at or near the model, or a hub name\n"
          "([org/]name[@revision] or hf://org/name/path).\n"
          "Exit codes: 0 done, 1 the answer is no, 2 it could not be done.\n",
          out);
}

void show_overview(FILE *out)
{
    const command *c;
    fputs("tonsor: open, check, convert and cut LLM checkpoints\n\n"
          "Usage: tonsor COMMAND [ARGUMENTS]\n"
          "       tonsor COMMAND --help\n"
          "       tonsor --version\n",
          out);
    for (size_t i = 0; (c = command_at(i)); i++) {
        if (c->is_about_tonsor) {
            fputs("       tonsor ", out);
            show_synopsis(out, c, 0);
            fputc('\n', out);
        }
    }
    fputs("\nCommands:\n", out);
    for (size_t i = 0; (c = command_at(i)); i++) {
        if (!c->is_about_tonsor) {
            fputs("  ", out);
            int width = show_synopsis(out, c, 8);
            fprintf(out, "%*s%s\n", 19 - width, "", c->summary);
        }
    }
    fputs("\nExamples:\n", out);
    for (size_t i = 0; (c = command_at(i)); i++)
        if (!c->is_about_tonsor)
            fprintf(out, "  %.*s\n", (int)strcspn(c->examples, "\n"), c->examples);
    show_sources(out);
}

const char *heading_of(const option_row *option)
{
    return option->group == FOR_WRITERS                 ? "Writing"
           : option->group & (FOR_WINDOWS | FOR_ENGINE) ? "Running"
           : option->group == FOR_READERS               ? "Reading"
           : option->group & (FOR_ALL | FOR_HELP)       ? "General"
                                                        : NULL;
}

void show_help(const command *c)
{
    printf("tonsor %s: %s\n\nUsage: tonsor ", c->name, c->summary);
    show_synopsis(stdout, c, 0);
    if (!c->is_about_tonsor)
        fputs(" [OPTIONS]", stdout);
    if (reads_a_model(c))
        fputs(" [KEY=VALUE...]", stdout);
    printf("\n\n%s\n\nExamples:\n", c->description);
    show_indented(stdout, c->examples);

    const char *heading = NULL;
    const option_row *option;
    for (size_t i = 0; (option = option_at(c, i)); i++) {
        const char *own = heading_of(option) ? heading_of(option) : "Options";
        if (!heading || strcmp(heading, own) != 0)
            printf("\n%s:\n", heading = own);
        int width = printf("  --%s %s", option->name, option->value ? option->value : "");
        printf("%*s%s\n", width < 25 ? 25 - width : 1, "", option->help);
    }
    if (reads_a_model(c))
        show_sources(stdout);
}
