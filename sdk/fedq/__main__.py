from fedq._cli import app

app(prog_name="fedq")
